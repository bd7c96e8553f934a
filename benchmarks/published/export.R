# Rscript benchmarks/published/export.R [FOLDER] writes the data of FOLDER/models.json from the R packages that hold them.
suppressMessages(library(jsonlite))
folder <- c(commandArgs(TRUE), "benchmarks/published")[1]
models <- read_json(file.path(folder, "models.json"))
dir.create(file.path(folder, "data"), showWarnings = FALSE)

absent <- character()
for (file in unique(sapply(models, `[[`, "file"))) {
  sharing <- Filter(function(m) m$file == file, models)
  source <- strsplit(sharing[[1]]$source, "::")[[1]]
  if (!nzchar(system.file(package = source[1]))) {
    absent <- union(absent, source[1])
    next
  }
  held <- new.env()
  data(list = source[2], package = source[1], envir = held)
  found <- as.data.frame(held[[source[2]]])
  used <- unlist(lapply(sharing, function(m) all.vars(as.formula(m$formula))))
  table <- found[names(found) %in% used]
  # A level that is a bare number gets an L in front, so that it is read back as a factor, unless R's stored fit
  # took the column for a number.
  numbers <- unlist(lapply(sharing, function(m)
    if (m$family == "ordinal") all.vars(as.formula(m$formula))[1] else strsplit(unlist(m$terms), ":")))
  for (name in setdiff(names(Filter(is.factor, table)), numbers))
    if (!anyNA(suppressWarnings(as.numeric(levels(table[[name]])))))
      levels(table[[name]]) <- paste0("L", levels(table[[name]]))
  write.csv(table, gzfile(file.path(folder, file)), row.names = FALSE)
}
if (length(absent)) stop("Some data are missing. Run install.packages(", deparse(absent), ")", call. = FALSE)
