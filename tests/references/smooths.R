# Writes tests/data/smooths.csv, which is simulated, and smooths.json, which has mgcv's fits of it.
# Run it from the root of the repository: Rscript tests/references/smooths.R
suppressMessages({library(mgcv); library(jsonlite)})
set.seed(27)
n <- 300
d <- data.frame(a = runif(n), b = runif(n, 10, 50), c = rnorm(n), w = runif(n), g = rep(1:15, 20))
d$arm <- c("control", "high", "low")[d$g %% 3 + 1]
u <- rnorm(15, sd = 0.5)[d$g]
curve <- sin(2 * pi * d$a)
d$y <- curve + cos(d$b / 9) * (1 + d$a) + 0.6 * d$c * d$a^2 + (d$arm == "high") * cos(5 * d$a) +
  0.25 * sin(5 * d$w) + u + rnorm(n, sd = 0.5)
d$count <- rpois(n, exp(1 + 0.7 * curve + 0.1 * cos(7 * d$w) + u))
d[] <- lapply(d, function(x) if (is.double(x)) round(x, 4) else x)
write.csv(d, "tests/data/smooths.csv", row.names = FALSE)
d <- transform(d, g = factor(g), arm = factor(arm))
# The last two rows lie beyond the data.
new <- d[c(seq(1, n, 30), 2, 3), ]
new[11:12, c("a", "b")] <- list(c(-0.1, 1.15), c(52, 7))

cases <- list(
  thin_plate = list("y ~ arm + s(a) + s(b) + s(w) + s(c) + (1 | g)"),
  cubic = list("y ~ s(a, bs = 'cr', k = 12) + s(b, bs = 'ps') + s(w, bs = 'cc') + (1 | g)"),
  orders = list("y ~ s(a, m = 1) + s(b, bs = 'ps', m = c(1, 1), k = 8) + s(w, m = 3)"),
  period = list("y ~ s(a, bs = 'cc', k = 7, knots = c(0, 1))", mgcv = "y ~ s(a, bs = 'cc', k = 7)",
    knots = list(a = c(0, 1))),
  smallest = list("y ~ s(a, k = 3) + s(b, k = 4, bs = 'cr') + (1 | g)"),
  surface = list("y ~ s(a, w) + s(b) + (1 | g)"),
  tensor = list("y ~ te(a, b) + (1 | g)"),
  margins = list("y ~ te(a, b, bs = c('ps', 'tp'), k = c(6, 4))"),
  interaction = list("y ~ s(a) + s(b) + ti(a, b) + (1 | g)"),
  by_factor = list("y ~ arm + s(a, by = arm) + s(b) + (1 | g)"),
  by_ordered = list("y ~ arm + s(a) + s(a, by = ordered(arm)) + s(b)"),
  by_number = list("y ~ s(a) + s(a, by = c) + s(b) + (1 | g)"),
  random = list("y ~ s(a) + s(b) + s(g, bs = 're') + s(w, factor(g), bs = 're')",
    mgcv = "y ~ s(a) + s(b) + s(g, bs = 're') + s(w, g, bs = 're')"),
  counts = list("count ~ s(a) + s(w) + (1 | g)", family = "poisson")
)
fits <- lapply(cases, function(case) {
  family <- if (is.null(case$family)) "gaussian" else case$family
  text <- if (is.null(case$mgcv)) case[[1]] else case$mgcv
  has_clusters <- grepl("(1 | g)", text, fixed = TRUE)
  text <- sub("(1 | g)", "s(g, bs = 're')", text, fixed = TRUE)
  fit <- gam(as.formula(text), family, d, method = "REML", knots = case$knots)
  table <- summary(fit)$s.table
  table <- table[seq_len(nrow(table) - has_clusters), , drop = FALSE]
  link <- predict(fit, new, se.fit = TRUE)
  terms <- predict(fit, new, type = "iterms", se.fit = TRUE)
  first <- fit$smooth[[1]]$label
  list(
    formula = unbox(case[[1]]), family = unbox(family), edf = table[, 1], df = table[, 2],
    p = table[, 4], intercept = unbox(coef(fit)[[1]]), link = c(link$fit), link_se = c(link$se.fit),
    first = terms$fit[, first], first_se = terms$se.fit[, first]
  )
})
about <- list(mgcv = unbox(as.character(packageVersion("mgcv"))), new = as.list(new), fits = fits)
writeLines(toJSON(about, digits = I(6)), "tests/data/smooths.json")
