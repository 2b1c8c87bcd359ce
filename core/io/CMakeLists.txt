genscope_library(io
    SOURCES adapter.cpp chat_template.cpp checkpoint.cpp config.cpp embeddings.cpp file_kind.cpp foreign_format.cpp
            generation_config.cpp json_lists.cpp model_folder.cpp npy.cpp options.cpp outputs.cpp pickle.cpp
            safetensors.cpp stored_tensor.cpp table_cells.cpp tensor_file.cpp text_table.cpp torch_file.cpp
            weight_prints.cpp zip_archive.cpp
    PUBLIC genscope::base genscope::trace
    PRIVATE deps::zip)
