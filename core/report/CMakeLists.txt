genscope_library(report SOURCES markdown.cpp redact.cpp report.cpp PUBLIC genscope::check PRIVATE deps::zip)
