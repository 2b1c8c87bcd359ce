#include "core/io/foreign_format.h"

namespace genscope {

void refuseForeignFormat(const MappedFile& file) {
    constexpr const char* kWebPage = "it is a web page, not the file that the page offers; download it again";
    for (const auto& [magic, cause] : std::initializer_list<std::pair<std::string_view, const char*>>{
             {"GGUF", "it is a GGUF file, which holds a whole model; open the file itself as the model"},
             {"\x1F\x8B\x08", "it is compressed with gzip; unpack it first"},
             {"\x89HDF", "HDF5 files are not supported; save the array with np.save"},
             {"PAR1", "Parquet files are not supported; save the array with np.save"},
             {"MATLAB", "MATLAB files are not supported; save the array as CSV"},
             {"\xD0\xCF\x11\xE0", "it is an Excel workbook; save the sheet as CSV"},
             {"<!DOCTYPE", kWebPage},
             {"<!doctype", kWebPage},
             {"<html", kWebPage}}) {
        if (file.bytes().starts_with(magic)) throw InputError(file.path(), cause);
    }
}

}  // namespace genscope
