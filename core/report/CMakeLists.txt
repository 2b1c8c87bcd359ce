genscope_library(report SOURCES contents.cpp cut_out.cpp html.cpp markdown.cpp redact.cpp report.cpp svg.cpp
    PUBLIC genscope::charts PRIVATE deps::zip)
