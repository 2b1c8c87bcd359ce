genscope_library(text
    SOURCES added_tokens.cpp auto_tokenizer.cpp bpe.cpp detokenizer.cpp listed_tokens.cpp normalizer.cpp
            pattern.cpp pre_tokenizer.cpp tokenizer.cpp tokenizer_classes.cpp
    PUBLIC genscope::base
    PRIVATE deps::pcre2 deps::utf8proc)
