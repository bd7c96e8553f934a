# Writes tests/data/families.csv, visits.csv and families.json. Run from the project's root.
suppressMessages({library(glmmTMB); library(lme4); library(nlme); library(splines); library(jsonlite)})
set.seed(17)
n <- 240; g <- rep(1:30, each = 8); x <- round(rnorm(n), 3); z <- round(rnorm(n), 3)
eta <- 0.7 + 0.4 * x + rnorm(30, sd = 0.6)[g]; mu <- exp(eta); p <- plogis(eta - 0.7)
kept <- runif(n) > plogis(-1 + 0.6 * z); w <- sample(1:6, n, TRUE)
d <- data.frame(
  g, x, z, w, a = sample(c("p", "q", "r"), n, TRUE), b = sample(c("u", "v"), n, TRUE),
  count = rnbinom(n, size = 3, mu = mu) * kept, share = round(rbeta(n, 8 * p, 8 - 8 * p), 5),
  k = rbinom(n, w, p), y = round(eta + rnorm(n) * exp(0.3 * z) / sqrt(w), 3)
)
write.csv(d, "tests/data/families.csv", row.names = FALSE, quote = FALSE)

visits <- expand.grid(time = 1:4, id = 1:40)
visits$arm <- c("control", "drug")[1 + visits$id %% 2]
noise <- t(chol(0.6^abs(outer(1:4, 1:4, "-")) * outer(1:4, 1:4)^0.3)) %*% matrix(rnorm(160), 4)
visits$y <- round(10 + 0.5 * visits$time * (visits$arm == "drug") + c(noise), 3)
visits <- visits[visits$time <= sample(2:6, 40, TRUE)[visits$id] & runif(160) > 0.08, ]
write.csv(visits, "tests/data/visits.csv", row.names = FALSE, quote = FALSE)

record <- function(fit, beta) list(
  loglik = c(logLik(fit)), beta = unname(beta), se = unname(sqrt(diag(as.matrix(
    if (inherits(fit, "glmmTMB")) vcov(fit)$cond else vcov(fit)
  ))))
)
tmb <- function(formula, ..., data = d) {
  fit <- glmmTMB(formula, data, ...)
  c(record(fit, fixef(fit)$cond), lapply(fixef(fit)[-1], unname))
}
repeated <- function(correlation, weights = NULL) {
  control <- glsControl(tolerance = 1e-10, msTol = 1e-12)
  fit <- gls(y ~ arm * time, visits, correlation, weights, method = "ML", control = control)
  restricted <- update(fit, method = "REML", correlation = correlation, weights = weights, control = control)
  list(ml = record(fit, coef(fit)), reml = record(restricted, coef(restricted)))
}
by_time <- varIdent(form = ~ 1 | time)
precise <- lmer(y ~ x + (1 | g), d, weights = w, REML = FALSE)
terms <- c(
  "ns(x, 3)", "bs(x, df = 5)", "ns(x, knots = c(-0.5, 0.5))", "bs(x, degree = 2)",
  "poly(x, 2, raw = TRUE)", "poly(x, 3)", "C(factor(a), contr.sum)", "C(factor(a), contr.helmert)",
  "C(factor(a), contr.poly)", "C(factor(a), base = 2)", "interaction(a, b)", "dummy(a, \"q\")",
  "I(w %% 3) + I(w %/% 2)", "pmax(x, 0) + pmin(x, z, 1)", "ifelse(a == \"q\", x, 0)",
  "ifelse(x > 0, \"up\", \"down\")", "log(w, 2) + sin(2 * pi * x)", "as.numeric(factor(a))",
  "factor(a, levels = c(\"r\", \"p\", \"q\"))", "(x > 0) / z", "0 + I(a %in% c(\"p\", \"r\"))",
  "I(-x^2) + I(2^-w) + I(!(x > 0) | w == 2)", "cut(x, c(-9, 0, 1, 9))", "scale(x, scale = FALSE)",
  "a + x %in% a", "I(x - mean(x))", "ave(x, g)"
)
columns <- function(term) unname(model.matrix(as.formula(paste("~", term)), d)[1:8, , drop = FALSE])
write_json(list(
  source = paste("R", getRversion(), "glmmTMB", packageVersion("glmmTMB"), "lme4", packageVersion("lme4"), "nlme", packageVersion("nlme")),
  zinb = tmb(count ~ x + (1 | g), ziformula = ~z, family = nbinom2),
  beta = tmb(share ~ x + (1 | g), dispformula = ~z, family = beta_family),
  dispersion = tmb(y ~ x + (1 | g), dispformula = ~z),
  precision = record(precise, fixef(precise)),
  us = repeated(corSymm(form = ~ time | id), by_time),
  cs = repeated(corCompSymm(form = ~ 1 | id), by_time),
  homcs = repeated(corCompSymm(form = ~ 1 | id)),
  ar1 = repeated(corAR1(form = ~ time | id)),
  hetar1 = repeated(corAR1(form = ~ time | id), by_time),
  diag = repeated(NULL, by_time),
  matrices = sapply(terms, columns, simplify = FALSE),
  beyond = list(
    ns = unname(unclass(predict(ns(d$x, 3), c(-5, 5)))[, ]),
    bs = unname(unclass(suppressWarnings(predict(bs(d$x, 5), c(-5, 5))))[, ])
  )
), "tests/data/families.json", auto_unbox = TRUE, digits = I(10))
