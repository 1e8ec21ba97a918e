# One lasso path, timed. glmnet.py writes the .bin files that this reads, and reads those that it writes.
suppressPackageStartupMessages(library(glmnet))

doubles <- function(path) readBin(path, "double", file.size(path) / 8)

y <- doubles("y.bin")
alphas <- doubles("alphas.bin")
shape <- doubles("shape.bin")
cells <- doubles("cells.bin")
X <- if (file.exists("rows.bin")) {
  Matrix::sparseMatrix(doubles("rows.bin") + 1, doubles("columns.bin") + 1, x = cells, dims = shape)
} else {
  matrix(cells, shape[1], shape[2], byrow = TRUE)
}

seconds <- Inf
for (run in 1:2) {
  started <- Sys.time()
  path <- glmnet(X, y, family = "binomial", lambda = alphas, standardize = FALSE)
  seconds <- min(seconds, as.numeric(Sys.time() - started, units = "secs"))
}

writeBin(seconds, "seconds.bin")
writeBin(as.vector(as.matrix(coef(path))), "coefficients.bin")
