#include "core/compare/weights.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <ranges>
#include <regex>
#include <set>

#include <fmt/format.h>

#include "core/base/strings.h"

namespace genscope {
namespace {

using How = WeightDifference::Kind;
using Sums = std::array<float, kWeightLines>;

constexpr float kQuantisedGrain = 0.004F;  // bfloat16 has a third of this

/// A fingerprint with its matrix seen either way round.
struct Matrix {
    const WeightPrint* print;
    int64_t rows;
    int64_t columns;
    std::array<Sums, 4> sums;  // down the columns, plain and signed, and then along the rows

    explicit Matrix(const WeightPrint& of) : print(&of), sums{} {
        const int64_t count = checkedCount(of.shape).value_or(0);
        columns = of.shape.size() < 2               ? kWeightLines
                  : of.shape.back() >= kWeightLines ? of.shape.back()
                                                    : count / std::max<int64_t>(of.shape[0], 1);
        rows = columns == 0 ? 0 : (count + columns - 1) / columns;
        for (size_t index = 0; index < of.sums.values.size(); ++index)
            sums[index / kWeightLines][index % kWeightLines] = of.sums.values[index];
    }

    Matrix transposed() const {
        Matrix turned = *this;
        std::swap(turned.rows, turned.columns);
        turned.sums = {sums[2], sums[3], sums[0], sums[1]};
        return turned;
    }
    bool isRead() const { return !print->sums.values.empty(); }
    bool isVector() const { return print->shape.size() < 2; }
    bool hasShapeOf(const Matrix& other) const { return rows == other.rows && columns == other.columns; }
};

double dot(const Matrix& a, const Matrix& b, std::initializer_list<size_t> lines) {
    double sum = 0;
    for (const size_t line : lines)
        sum = std::inner_product(a.sums[line].begin(), a.sums[line].end(), b.sums[line].begin(), sum);
    return sum;
}

/// Of `b` from `factor` times `a`.
float apartIn(const Matrix& a, const Matrix& b, std::initializer_list<size_t> lines, double factor = 1) {
    double apart = 0;
    for (const size_t line : lines) {
        for (size_t index = 0; index < kWeightLines; ++index)
            apart += std::pow(b.sums[line][index] - factor * a.sums[line][index], 2);
    }
    if (!std::isfinite(apart))
        return std::isfinite(dot(a, a, lines)) == std::isfinite(dot(b, b, lines)) ? 0 : HUGE_VALF;
    // Signed sums may cancel by chance, though their errors do not.
    double usual = 0;
    for (const size_t line : lines)
        usual += static_cast<double>(line < 2 ? a.rows * std::min(a.columns, kWeightLines)
                                              : a.columns * std::min(a.rows, kWeightLines));
    const double size = factor * factor * std::max(dot(a, a, lines), usual * a.print->spread * a.print->spread);
    return static_cast<float>(std::sqrt(apart / std::max(size > 0 ? size : dot(b, b, lines), 1e-60)));
}

float errorOf(const Matrix& a, const Matrix& b, double factor = 1) {
    return a.hasShapeOf(b) ? std::max(apartIn(a, b, {1, 3}, factor), apartIn(a, b, {0, 2}, factor) / 2) : HUGE_VALF;
}

float ulpOf(const std::string& dtype) {
    return dtype == "bfloat16" ? 0.004F : dtype == "float16" ? 0.0005F : 0;
}

std::string describeType(const WeightPrint& weight) {
    return weight.dtype + " " + formatShape(weight.shape);
}

std::string roleOf(const std::string& name) {
    static const std::regex kNumber(R"(\.\d+\.)");
    return std::regex_replace(name, kNumber, ".*.");
}

class WeightMatcher {
public:
    WeightMatcher(std::span<const WeightPrint> a, std::span<const WeightPrint> b, const ExactError& exactError)
        : a_(a.begin(), a.end()), b_(b.begin(), b.end()), exactError_(exactError) {
        for (const Matrix& each : a_) byName_.try_emplace(plainNameOf(each.print->name), &each);
        const auto usualGrain = [](const std::vector<Matrix>& all) {
            std::vector<float> grains;
            for (const Matrix& each : all)
                grains.push_back(each.isRead() && !each.isVector() ? each.print->grain : NAN);
            return medianOf(std::move(grains));
        };
        const auto [fine, coarse] = std::minmax({usualGrain(a_), usualGrain(b_)});
        forVectors_ = coarse > 2 * fine ? std::min(3 * coarse, ulpOf("bfloat16")) : 0;
    }

    WeightComparison compare() && {
        std::vector<const Matrix*> unnamed;
        for (const Matrix& own : b_) {
            const auto twin = byName_.find(plainNameOf(own.print->name));
            if (twin != byName_.end()) {
                compareNamed(*twin->second, own);
            } else if (!own.print->isBuffer) {
                unnamed.push_back(&own);
            }
        }
        for (const Matrix* own : unnamed) findByValue(*own);
        findJoined(a_, b_, false);
        findJoined(b_, a_, true);
        listTheRest();
        noteSwaps();
        noteCoarse();
        std::ranges::stable_sort(found_.differences, std::greater(), [](const WeightDifference& each) {
            return std::pair(each.isFault(), std::isnan(each.error) ? 0 : each.error);
        });
        return std::move(found_);
    }

private:
    /// What rounding explains. Two tensors that are rounded alike must be equal, unless both are quantised.
    float allowance(const Matrix& a, const Matrix& b) const {
        constexpr float kMost = 0.5F;
        constexpr float kOfSums = 1e-5F;
        const auto [fine, coarse] = std::minmax(a.print->grain, b.print->grain);
        const float ofType =
            a.print->dtype == b.print->dtype ? 0 : std::max(ulpOf(a.print->dtype), ulpOf(b.print->dtype));
        const bool isRounded = coarse > 2 * fine || coarse > kQuantisedGrain;
        const float ofGrain = a.isVector() ? forVectors_ : isRounded ? std::max(3 * coarse, forVectors_) : 0;
        return std::min(std::max({kOfSums, ofType, ofGrain}), kMost);
    }

    WeightDifference& add(How kind, const Matrix* a, const Matrix* b, float error, float amount = 0) {
        placed_.insert({a, b});
        const std::string twin = a != nullptr ? a->print->name : "";
        const std::string name = b != nullptr ? b->print->name : twin;
        return found_.differences.emplace_back(WeightDifference{
            kind, name, twin, a != nullptr && b != nullptr && plainNameOf(name) == plainNameOf(twin), error, amount,
            a != nullptr ? describeType(*a->print) : "", b != nullptr ? describeType(*b->print) : ""});
    }

    void addEqual(const Matrix& a, const Matrix& b, float error) {
        constexpr float kOfSums = 1e-5F;
        placed_.insert({&a, &b});
        found_.twins[b.print->name] = a.print->name;
        if (error > kOfSums) add(How::Rounded, &a, &b, error);
        if (!b.isVector()) errors_[roleOf(b.print->name)].push_back(error);
    }

    /// The same values in another order.
    std::optional<How> reordering(const Matrix& a, const Matrix& b) const {
        const float most = allowance(a, b);
        if (a.isVector() || b.isVector()) {
            const bool isAlike = std::abs(a.print->spread - b.print->spread) <= 1e-6 * a.print->spread &&
                                 std::abs(a.print->mean - b.print->mean) <= 1e-6 * a.print->spread;
            return isAlike && a.hasShapeOf(b) ? std::optional(How::RowsPermuted) : std::nullopt;
        }
        if (errorOf(a.transposed(), b) <= most) return How::Transposed;
        // A line keeps its sum, but not its signed sum. One that keeps both has only been missed by some other change.
        const auto isShuffled = [&](size_t line) {
            return a.hasShapeOf(b) && apartIn(a, b, {line}) <= most && apartIn(a, b, {line + 1}) > most;
        };
        if (isShuffled(0)) return How::RowsPermuted;
        if (isShuffled(2)) return How::ColumnsPermuted;
        return std::nullopt;
    }

    void addChanged(const Matrix& a, const Matrix& b, float error) {
        const float most = std::min(std::max(allowance(a, b), ulpOf(b.print->dtype)), error / 4);
        const double factor = dot(a, b, {1, 3}) / dot(a, a, {1, 3});
        const float shift = b.print->mean - a.print->mean;
        Matrix shifted = a;
        for (float& sum : shifted.sums[0]) sum += shift * static_cast<float>(a.rows);
        for (float& sum : std::span(shifted.sums[2]).first(std::min(a.rows, kWeightLines)))
            sum += shift * static_cast<float>(a.columns);
        const auto variance = [](const WeightPrint& each) { return each.spread * each.spread - each.mean * each.mean; };
        const bool keepsVariance = std::abs(variance(*a.print) - variance(*b.print)) <= variance(*a.print) / 10;
        if (b.print->spread == 0 && a.print->spread > 0) {
            add(How::Scaled, &a, &b, error, 0);
        } else if (errorOf(a, b, factor) <= most) {
            add(How::Scaled, &a, &b, error, static_cast<float>(factor));
        } else if (keepsVariance && apartIn(shifted, b, {0, 2}) <= std::min(most, apartIn(a, b, {0, 2}) / 4)) {
            add(How::Shifted, &a, &b, error, shift);
        } else {
            add(How::Changed, &a, &b, error);
        }
    }

    /// One in the same layer if there is one.
    const Matrix* equalTo(const Matrix& own, const std::vector<Matrix>& others) const {
        const Matrix* best = nullptr;
        for (const Matrix& other : others) {
            if (!other.hasShapeOf(own) || !other.isRead() || !(errorOf(other, own) <= allowance(other, own))) continue;
            const auto rank = [&](const Matrix& each) {
                return std::tuple(errorOf(each, own), layerNumberIn(each.print->name) != layerNumberIn(own.print->name),
                                  placed_.contains(&each));
            };
            if (best == nullptr || rank(other) < rank(*best)) best = &other;
        }
        return best;
    }

    void compareNamed(const Matrix& a, const Matrix& b) {
        placed_.insert({&a, &b});
        const bool isCache =
            b.print->isBuffer && (!a.hasShapeOf(b) || b.print->name.find("cache") != std::string::npos);
        if (isCache) return;
        if (!a.isRead() || !b.isRead()) {
            found_.unread += b.print->isBuffer ? 0 : 1;
            return;
        }
        const bool isExact = exactError_ && a.print->shape == b.print->shape;
        const float error = isExact ? exactError_(*a.print, *b.print) : errorOf(a, b);
        if (error <= allowance(a, b)) return addEqual(a, b, error);
        const bool showsInPrint = errorOf(a, b) > allowance(a, b);
        if (const auto order = showsInPrint ? reordering(a, b) : std::nullopt) {
            add(*order, &a, &b, std::isinf(error) ? 1 : error);
        } else if (!a.hasShapeOf(b)) {
            add(How::Reshaped, &a, &b, 1);
        } else if (const Matrix* other = showsInPrint && b.print->spread > 0 ? equalTo(b, a_) : nullptr) {
            add(How::Misplaced, &a, &b, error).twin = found_.twins[b.print->name] = other->print->name;
        } else {
            addChanged(a, b, error);
        }
    }

    void findByValue(const Matrix& own) {
        if (!own.isRead()) {
            placed_.insert(&own);
            ++found_.unread;
            return;
        }
        if (const Matrix* same = equalTo(own, a_)) return addEqual(*same, own, errorOf(*same, own));
        for (const Matrix& other : a_) {
            if (placed_.contains(&other) || !other.isRead() || other.rows * other.columns != own.rows * own.columns)
                continue;
            if (const auto order = reordering(other, own)) {
                found_.twins[own.print->name] = other.print->name;
                add(*order, &other, &own, 0);
                return;
            }
        }
    }

    /// Sums down the columns add up when tensors are stacked, in whatever order their rows then lie.
    void findJoined(const std::vector<Matrix>& pieces, const std::vector<Matrix>& wholes, bool arePiecesSecond) {
        std::map<std::optional<int64_t>, std::map<std::string, std::vector<const Matrix*>>> byLayerAndRole;
        for (const Matrix& piece : pieces) {
            if (!placed_.contains(&piece) && piece.isRead() && !piece.print->isBuffer)
                byLayerAndRole[layerNumberIn(piece.print->name)][roleOf(piece.print->name)].push_back(&piece);
        }
        for (const Matrix& whole : wholes) {
            if (placed_.contains(&whole) || !whole.isRead() || whole.print->isBuffer) continue;
            std::vector<std::vector<const Matrix*>> roles;
            for (const auto& entry : byLayerAndRole[layerNumberIn(whole.print->name)]) roles.push_back(entry.second);
            for (const Matrix& turned : {whole, whole.transposed()}) {
                std::vector<const Matrix*> chosen;
                if (!addsUp(turned, roles, chosen, kMostJoined)) continue;
                placed_.insert(&whole);
                placed_.insert(chosen.begin(), chosen.end());
                std::vector<std::string> names;
                for (const Matrix* piece : chosen) {
                    if (names.size() < kMostJoined) names.push_back(piece->print->name);
                    if (arePiecesSecond) add(How::Regrouped, &whole, piece, 0);
                }
                if (!arePiecesSecond)
                    add(How::Regrouped, chosen[0], &whole, 0).twin = fmt::to_string(fmt::join(names, ", "));
                break;
            }
        }
    }

    bool addsUp(const Matrix& whole, std::span<const std::vector<const Matrix*>> roles,
                std::vector<const Matrix*>& chosen, size_t room) const {
        Matrix sum = whole;
        sum.rows = 0;
        sum.sums[0] = {};
        for (const Matrix* piece : chosen) {
            sum.rows += piece->rows;
            std::ranges::transform(sum.sums[0], piece->sums[0], sum.sums[0].begin(), std::plus());
        }
        if (sum.rows >= whole.rows)
            return sum.rows == whole.rows && !chosen.empty() &&
                   apartIn(sum, whole, {0}) <= allowance(*chosen[0], whole);
        for (size_t role = 0; role < roles.size() && room > 0; ++role) {
            if (roles[role][0]->columns != whole.columns || roles[role][0]->isVector() != whole.isVector()) continue;
            chosen.insert(chosen.end(), roles[role].begin(), roles[role].end());
            if (addsUp(whole, roles.subspan(role + 1), chosen, room - 1)) return true;
            chosen.resize(chosen.size() - roles[role].size());
        }
        return false;
    }

    void listTheRest() {
        const auto isLeft = [&](const Matrix& each) { return !placed_.contains(&each) && !each.print->isBuffer; };
        // A quantised port may keep its weights as buffers of integers.
        found_.unread += std::ranges::count_if(b_, [](const Matrix& each) {
            return each.print->isBuffer && each.print->shape.size() > 1 && each.print->dtype.ends_with("int8");
        });
        for (const Matrix& own : b_) {
            if (!isLeft(own)) continue;
            const auto twin = std::ranges::find_if(a_, [&](const Matrix& other) {
                return other.hasShapeOf(own) && isLeft(other) && other.isRead() &&
                       layerNumberIn(other.print->name) == layerNumberIn(own.print->name);
            });
            if (twin != a_.end()) {
                addChanged(*twin, own, errorOf(*twin, own));
            } else if (found_.unread == 0 && own.print->spread > 0) {
                add(How::Extra, nullptr, &own, 1);
            }
        }
        for (const Matrix& other : a_) {
            if (!isLeft(other)) continue;
            found_.unread += other.isRead() ? 0 : 1;
            // A tied head is stored once or twice, and a bias of zeros need not be stored at all.
            if (found_.unread == 0 && other.print->spread > 0 && equalTo(other, b_) == nullptr)
                add(How::Missing, &other, nullptr, 1);
        }
    }

    void noteSwaps() {
        std::set<std::pair<std::string, std::string>> moves;
        for (const auto& [name, twin] : found_.twins) moves.emplace(plainNameOf(name), plainNameOf(twin));
        for (WeightDifference& each : found_.differences) {
            if (each.kind == How::Misplaced && moves.contains({plainNameOf(each.twin), plainNameOf(each.name)}))
                each.kind = How::Swapped;
        }
    }

    /// Against the same tensor in the other layers, since a method may well treat one kind of tensor differently.
    void noteCoarse() {
        constexpr float kLeast = 0.03F;
        constexpr float kTimes = 4;
        std::vector<float> all;
        float usual = 0;
        for (const auto& [role, errors] : errors_) all.insert(all.end(), errors.begin(), errors.end());
        for (const auto& [role, errors] : errors_) usual = std::max(usual, errors.size() > 1 ? medianOf(errors) : 0);
        for (WeightDifference& each : found_.differences) {
            const auto role = errors_.find(roleOf(each.name));
            if (each.kind != How::Rounded || role == errors_.end()) continue;
            const float neighbours = medianOf(role->second.size() > 2 ? role->second : all);
            if (each.error > std::max(kLeast, kTimes * neighbours)) {
                each.kind = How::Coarse;
                each.amount = neighbours;
            } else if (role->second.size() == 1) {
                usual = std::max(usual, each.error);
            }
        }
        found_.rounding = usual;
    }

    static constexpr size_t kMostJoined = 4;

    std::vector<Matrix> a_;
    std::vector<Matrix> b_;
    const ExactError& exactError_;
    std::map<std::string, const Matrix*> byName_;
    std::set<const Matrix*> placed_;
    std::map<std::string, std::vector<float>> errors_;  // of the matrices that are equal or rounded, by role
    float forVectors_ = 0;                              // they are too short to show their own rounding
    WeightComparison found_;
};

/// Packed numbers cannot be compared, so their error is taken from their type.
float errorOfPacked(std::span<const WeightPrint> all, std::span<const WeightPrint> others) {
    constexpr float kOfEightBits = 0.025F;
    constexpr float kOfFourBits = 0.12F;
    const auto readable = [](std::span<const WeightPrint> weights) {
        int64_t count = 0;
        for (const WeightPrint& each : weights)
            count += each.sums.values.empty() ? 0 : checkedCount(each.shape).value_or(0);
        return count;
    };
    float error = 0;
    for (const WeightPrint& each : all) {
        if (!each.sums.values.empty() || each.shape.size() < 2 || 5 * readable(all) > 4 * readable(others)) continue;
        if (each.dtype == "int8" || each.dtype.starts_with("float8")) return kOfEightBits;
        if (each.dtype == "uint8" || each.dtype == "int32" || !each.isBuffer) error = kOfFourBits;
        if (error > 0) break;
    }
    return error;
}

}  // namespace

bool WeightDifference::isFault() const {
    const bool isLayout = kind == How::Transposed || kind == How::RowsPermuted || kind == How::ColumnsPermuted;
    return kind != How::Rounded && kind != How::Regrouped && (!isLayout || hasSameName);
}

const WeightDifference* WeightComparison::find(const std::string& name) const {
    const std::string plain = plainNameOf(name);
    const auto found = std::ranges::find(differences, plain, [](const auto& each) { return plainNameOf(each.name); });
    return found == differences.end() ? nullptr : &*found;
}

std::optional<int64_t> layerNumberIn(const std::string& name) {
    for (const auto word : std::views::split(name, '.')) {
        if (const auto number = parseInteger(std::string(word.begin(), word.end()))) return number;
    }
    return std::nullopt;
}

std::string plainNameOf(std::string_view name) {
    constexpr std::array kWrappers{"model", "transformer", "base_model", "base_layer", "module", "_orig_mod"};
    std::string plain;
    for (const auto piece : std::views::split(name, '.')) {
        const std::string word(piece.begin(), piece.end());
        if (std::ranges::count(kWrappers, word) == 0) plain += (plain.empty() ? "" : ".") + word;
    }
    return plain;
}

WeightComparison compareWeights(std::span<const WeightPrint> a, std::span<const WeightPrint> b,
                                const ExactError& exactError) {
    if (a.empty() || b.empty()) return {};
    WeightComparison found = WeightMatcher(a, b, exactError).compare();
    found.rounding = std::max({found.rounding, errorOfPacked(a, b), errorOfPacked(b, a)});
    return found;
}

const WeightDifference* weightBehind(const WeightComparison& weights, const ModelInfo& model, const Stage& stage) {
    static const std::regex kOfHead(R"(head|norm|ln_f|embed_out|(^|\.)(out|output|last)\.)");
    const auto nearness = [&](const WeightDifference& each) {
        const std::string name = plainNameOf(each.name);
        const auto isIn = [&](const std::string& module) { return name.starts_with(plainNameOf(module) + "."); };
        if (!each.isFault()) return 0;
        if (std::ranges::none_of(model.layers, isIn, &LayerInfo::name)) {
            const bool isFirst = stage.kind == Stage::Kind::Input || (stage.isInLayer() && stage.layerInB == 0);
            return (std::regex_search(name, kOfHead) ? stage.kind == Stage::Kind::Logits : isFirst) ? 1 : 0;
        }
        if (!stage.isInLayer() || !isIn(model.layers[stage.layerInB].name)) return 0;
        const LayerInfo& layer = model.layers[stage.layerInB];
        const bool isInPart =
            std::ranges::any_of(layer.parts, [&](const std::string& part) { return isIn(layer.name + "." + part); });
        return isIn(stage.name) ? 3 : isInPart ? 0 : 2;
    };
    const auto nearest = std::ranges::max_element(weights.differences, {}, nearness);
    return nearest != weights.differences.end() && nearness(*nearest) > 0 ? &*nearest : nullptr;
}

std::string moduleOf(const WeightDifference& difference) {
    return difference.name.substr(0, difference.name.rfind('.'));
}

std::string describeHow(const WeightDifference& each, const std::string& whose) {
    const std::string twin = each.hasSameName ? whose : whose + " " + each.twin;
    const std::string error = formatDistance(each.error);
    switch (each.kind) {
        case How::Rounded: return fmt::format("differs by {}, which its rounding explains", error);
        case How::Coarse:
            return fmt::format("is quantised more coarsely than its neighbours: its error is {}, and theirs is {}",
                               error, formatDistance(each.amount));
        case How::Scaled:
            return each.amount == 0 ? "is all zeros" : fmt::format("is {} scaled by {:.3g}", twin, each.amount);
        case How::Shifted: return fmt::format("is {} shifted by {:+.3g}", twin, each.amount);
        case How::Transposed: return fmt::format("is {} transposed", twin);
        case How::RowsPermuted: return fmt::format("is {} with its rows permuted", twin);
        case How::ColumnsPermuted: return fmt::format("is {} with its columns permuted", twin);
        case How::Misplaced: return "holds the values of " + whose + " " + each.twin;
        case How::Swapped: return "is swapped with " + each.twin;
        case How::Regrouped: return "holds rows of " + twin;
        case How::Reshaped: return fmt::format("is {}, and {} is {}", each.inB, twin, each.inA);
        case How::Changed: return fmt::format("differs from {} by {}", twin, error);
        case How::Missing: return "is missing from the second";
        case How::Extra: break;
    }
    return "has values that no tensor of the first has";
}

std::string adviceOn(const WeightDifference& each) {
    static const std::regex kRotated(R"((^|\.)(w?[qk]|query|key|w?qkv)(_proj)?\.)");
    if (each.kind == How::RowsPermuted && std::regex_search(each.name, kRotated)) {
        return "The interleaved and half-split rotary layouts order these rows differently, so permute them only if "
               "the "
               "model's code uses the other layout.";
    }
    if (each.kind == How::Coarse) return "Quantise it as its neighbours are.";
    return "Check the code that converts or loads it.";
}

}  // namespace genscope
