# Time mets::recreg on the rows of a CSV file. Print the seconds, estimates and standard errors.
suppressPackageStartupMessages(library(mets))
rows <- read.csv(commandArgs(trailingOnly = TRUE)[1])
fit_model <- function() {
  recreg(Event(start, stop, status) ~ coastal + load + cluster(id), rows, cause = 1, death.code = 2)
}
seconds <- system.time(fit <- fit_model())[["elapsed"]]
cat(format(c(seconds, fit$coef, fit$se.coef), digits = 12))
