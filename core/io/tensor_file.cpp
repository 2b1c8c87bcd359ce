#include "core/io/tensor_file.h"

#include "core/base/text_encoding.h"
#include "core/io/foreign_format.h"
#include "core/io/json_lists.h"
#include "core/io/npy.h"
#include "core/io/safetensors.h"
#include "core/io/text_table.h"
#include "core/io/torch_file.h"

namespace genscope {
namespace {

StoredTensors readArchive(const ZipArchive& archive) {
    if (archive.has("xl/workbook.xml") || archive.has("content.xml")) {
        throw InputError(archive.path(), "it is a spreadsheet's workbook; save the sheet as CSV");
    }
    return isTorchArchive(archive) ? readTorchFile(archive) : readNpz(archive);
}

/// Nothing for a text file.
std::optional<StoredTensors> readBinary(const MappedFile& file) {
    const Path& path = file.path();
    const std::string_view bytes = file.bytes();
    if (looksLikeNpy(bytes)) return StoredTensors{{"", readNpy(file)}};
    if (looksLikeSafetensors(bytes)) return readSafetensors(file);
    if (ZipArchive::looksLikeOne(bytes)) return readArchive(ZipArchive(file));
    if (looksLikeOldTorchFile(bytes)) return readOldTorchFile(file);
    refuseForeignFormat(file);
    if (bytes.starts_with('\x80')) throw InputError(path, "a bare pickle; save the array with np.save or torch.save");
    return std::nullopt;
}

}  // namespace

StoredTensors readTensorFile(const Path& path, int64_t width) {
    if (auto tensors = readBinary(MappedFile(path))) return std::move(*tensors);
    // The mapping is gone before the numbers are parsed, so the text is in memory only once.
    const std::string text = decodeText(MappedFile(path).bytes(), path);
    if (looksLikeJson(text)) return readJsonLists(path, text);
    return {{"", readTextTable(path, text, width)}};
}

}  // namespace genscope
