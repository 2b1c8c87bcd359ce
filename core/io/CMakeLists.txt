genscope_library(io
    SOURCES checkpoint.cpp config.cpp embeddings.cpp file_kind.cpp model_folder.cpp npy.cpp pickle.cpp safetensors.cpp
            stored_tensor.cpp torch_file.cpp zip_archive.cpp
    PUBLIC genscope::base genscope::trace
    PRIVATE deps::zip)
