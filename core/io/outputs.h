#pragma once

#include <span>

#include "core/base/error.h"

/// Keeps an output from taking the place of a file that the user still wants.
namespace genscope {

enum class OutputKind : std::uint8_t { Trace, Logits, Tensor, Markdown, Page, Zip, Picture };

/// How genscope's own files of each kind start, or what they hold.
inline constexpr std::string_view kMarkdownMark = "## genscope report";
inline constexpr std::string_view kPageMark = "<article class=\"genscope";
inline constexpr std::string_view kPictureMark = "genscope screenshot";

/// The file could be replaced if the user insisted.
class NotOurs : public InputError {
public:
    using InputError::InputError;
};

/// Throws `InputError` if the file cannot be written, or is one of the `inputs`, or lies in a folder among them and is
/// not an earlier output. Unless `force`, it throws `NotOurs` for any other that genscope did not write as this kind.
void requireReplaceable(const Path& file, OutputKind kind, std::span<const Path> inputs, bool force);

}  // namespace genscope
