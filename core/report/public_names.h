#pragma once

#include <string>
#include <string_view>

/// Names that the libraries use, and so betray nobody. Any other may be a private project's.
namespace genscope {

/// Of a tensor that a model was given, such as "position_embeddings[0]".
bool isPublicInput(std::string_view path);
bool isPublicFamily(std::string_view family);
bool isPublicException(std::string_view name);
bool isPublicMask(std::string_view kind);
/// Without a local part, such as a team's own build has after its plus sign.
std::string publicVersion(const std::string& version);

}  // namespace genscope
