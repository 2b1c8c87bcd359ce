genscope_library(io
    SOURCES checkpoint.cpp config.cpp embeddings.cpp file_kind.cpp foreign_format.cpp json_lists.cpp model_folder.cpp
            npy.cpp pickle.cpp safetensors.cpp stored_tensor.cpp table_cells.cpp tensor_file.cpp text_table.cpp
            torch_file.cpp zip_archive.cpp
    PUBLIC genscope::base genscope::trace
    PRIVATE deps::zip)
