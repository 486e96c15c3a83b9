# Peers for the benchmarks, at their defaults. Each returns its time in seconds, and then its answer.
timed <- function(answer) {
  start <- Sys.time()
  force(answer)
  c(as.numeric(Sys.time() - start, units = "secs"), answer)
}

# The paper's recipe: L-BFGS-B in its box, with finite differences.
optim_loop <- function(t, d, mixture) {
  d <- drop(d)
  height <- function(t, m, v) exp((t^2 * v + 2 * t * m - d * m^2) / (2 * (1 + d * v))) / sqrt(1 + d * v)
  one <- if (mixture == 1) {
    function(t) optim(c(-1, 1), function(x) -sum(log((height(t, x[1], 1) + height(t, x[2], 0.25)) / 2)),
                      method = "L-BFGS-B", lower = -2, upper = 2)
  } else {
    function(t) optim(c(0.5, 1), function(x) {
      q <- 1 / (1 + d * x[2]^2)
      -sum(log(x[1] + (1 - x[1]) * sqrt(q) * exp(t^2 * x[2]^2 * q / 2)))
    }, method = "L-BFGS-B", lower = c(0, 0.2), upper = c(1, 5))
  }
  one(t[, 1])
  timed(apply(t, 2, function(column) -one(column)$value))
}

ash <- function(x, se) {
  loadNamespace("ashr")
  timed(ashr::ash(drop(x), drop(se), mixcompdist = "normal", prior = "uniform", outputlevel = c("loglik", "PosteriorMean"))$loglik)
}

# These give, for each column of Y, the time and the coefficients.
lasso <- function(X, Y) {
  loadNamespace("glmnet")
  apply(Y, 2, function(y) timed(as.numeric(coef(glmnet::cv.glmnet(X, y), s = "lambda.min"))[-1]))
}

bayes_c <- function(X, Y) {
  loadNamespace("BGLR")
  apply(Y, 2, function(y) timed({
    BGLR::BGLR(y, ETA = list(list(X = X, model = "BayesC", saveEffects = TRUE)), verbose = FALSE)
    colMeans(BGLR::readBinMat("ETA_1_b.bin"))
  }))
}

# LD comes as the panel's genotypes, in the blocks that vebjax uses: with its usual window of 3 cM it diverges.
# Only the sampler is timed.
ldpred2 <- function(panel, block, beta, se, n) {
  suppressMessages(library(bigsnpr))
  options(bigstatsr.check.parallel.blas = FALSE)
  genotypes <- add_code256(big_copy(panel, type = "raw"), code = CODE_012)
  ld <- snp_cor(genotypes, infos.pos = 1e6 * drop(block), size = 1, ncores = 2)
  scores <- Matrix::colSums(ld^2)
  ld <- as_SFBM(ld, compact = TRUE)
  sapply(seq_len(ncol(beta)), function(k) timed({
    table <- data.frame(beta = beta[, k], beta_se = se[, k], n_eff = drop(n))
    h2 <- snp_ldsc(scores, length(scores), (table$beta / table$beta_se)^2, table$n_eff, blocks = NULL)[["h2"]]
    chains <- snp_ldpred2_auto(ld, table, max(h2, 0.01), vec_p_init = seq_log(1e-4, 0.2, 4),
                               allow_jump_sign = FALSE, shrink_corr = 0.95, ncores = 2)
    spread <- sapply(chains, function(chain) diff(range(chain$corr_est)))
    kept <- which(spread > 0.95 * quantile(spread, 0.95, na.rm = TRUE))
    if (length(kept)) rowMeans(sapply(chains[kept], `[[`, "beta_est")) else rep(NaN, nrow(table))
  }))
}

read_matrix <- function(path) {
  numbers <- readBin(path, "double", file.size(path) / 8)
  matrix(numbers[-(1:2)], numbers[1], numbers[2])
}
files <- list.files(pattern = "\\.in$")
set.seed(1)
arguments <- setNames(lapply(files, read_matrix), sub("\\.in$", "", files))
writeBin(as.numeric(do.call(commandArgs(TRUE)[1], arguments)), "result")
