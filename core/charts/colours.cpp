#include "core/charts/colours.h"

#include <array>

namespace genscope {

std::optional<std::uint32_t> colourOf(Ink ink, bool dark) {
    const auto pick = [dark](std::uint32_t inLight, std::uint32_t inDark) { return dark ? inDark : inLight; };
    switch (ink) {
        case Ink::Prompt: return 0x56B4E9;
        case Ink::Embedding: return 0xF0C33C;
        case Ink::Generated: return 0x009E73;
        case Ink::Padding: return pick(0x8A8F98, 0x7A7F88);
        case Ink::Held: return pick(0xD3DCE6, 0x3D4754);
        case Ink::Unwritten: return pick(0xF3E9D2, 0x4A4230);
        case Ink::Visible:
        case Ink::Attention: return pick(0x0072B2, 0x3D9BD6);
        case Ink::Hidden: return pick(0xECEEF1, 0x2B2E34);
        case Ink::Recurrent:
        case Ink::Norm: return 0xCC79A7;
        case Ink::Dense: return pick(0xB4BAC3, 0x646B75);
        case Ink::Rounding:
        case Ink::Cache: return pick(0x9DB4CC, 0x586F89);
        case Ink::Input: return pick(0xBFE3D6, 0x2F5C4F);
        case Ink::Error:
        case Ink::Wrong: return pick(0xD55E00, 0xF0712A);
        case Ink::Request: return tintColour(0);
        case Ink::Limit:
        case Ink::Shared: return pick(0x4D5563, 0xC4CAD3);
        case Ink::Copied: return 0xF0C33C;
        case Ink::NotANumber: return 0xE6009E;
        case Ink::Free: return pick(0xF1F3F5, 0x2B2E34);
        case Ink::Change:
        case Ink::Transfer:
        case Ink::Expected: break;
    }
    return std::nullopt;
}

std::uint32_t tintColour(std::uint8_t tint) {
    // After Paul Tol's muted scheme, without the reds that would pass for a finding.
    constexpr std::array<std::uint32_t, kTintCount> kTints{0x44AA99, 0x6655BB, 0xDDCC77, 0x117733,
                                                           0x88CCEE, 0xAA4499, 0x999933};
    return kTints.at(tint);
}

std::vector<std::uint32_t> heatStops(bool isSigned) {
    if (isSigned) return {0x0072B2, 0xF7F7F7, 0xD98A00};
    return {0x440154, 0x3B528B, 0x21918C, 0x5EC962, 0xFDE725};
}

}  // namespace genscope
