#include "core/compare/values.h"

#include <algorithm>
#include <cmath>
#include <complex>
#include <numeric>

#include "core/compare/stages.h"

namespace genscope {
namespace {

using Line = std::span<const float>;

constexpr int64_t kMostRows = 64;
constexpr int64_t kShortestPiece = 8;  // shorter ones are too easily found by chance
constexpr int64_t kTrialPieces = 12;

double energyOf(Line values) {
    double sum = 0;
    for (const float value : values) sum += std::isfinite(value) ? static_cast<double>(value) * value : 0;
    return sum;
}

/// It gives up once it is over `bound`.
double squaresApart(Line a, Line b, double bound) {
    double sum = 0;
    for (size_t index = 0; index < a.size() && sum <= bound; ++index) {
        if (a[index] == b[index] || (std::isnan(a[index]) && std::isnan(b[index]))) continue;
        const double apart = static_cast<double>(a[index]) - b[index];
        sum += std::isfinite(apart) ? apart * apart : HUGE_VAL;
    }
    return sum;
}

/// Each row's even channels, and then its odd ones.
template <typename T>
std::vector<T> unzipped(std::span<const T> values, int64_t width) {
    std::vector<T> result(values.size());
    for (int64_t index = 0; index < std::ssize(values); ++index) {
        const int64_t channel = index % width;
        result[index - channel + channel % 2 * (width / 2) + channel / 2] = values[index];
    }
    return result;
}

/// A sample of a tensor's rows, with the least error that has been found for each of their values.
class RowCover {
public:
    RowCover(const FloatArray& own, float tolerance) : width_(own.shape.back()), reach_(std::min(3 * tolerance, 0.5F)) {
        const int64_t rows = std::ssize(own.values) / width_;
        const int64_t taken = std::min(rows, kMostRows);
        std::vector<float> energies;
        for (int64_t row = 0; row < taken; ++row) {
            const Line line = Line(own.values).subspan((rows - 1 - row * rows / taken) * width_, width_);
            values_.insert(values_.end(), line.begin(), line.end());
            energies.push_back(static_cast<float>(energyOf(line)));
        }
        // A row of nearly nothing is mostly rounding.
        for (const float energy : energies) energies_.push_back(std::max({energy, medianOf(energies) / 4, 1e-30F}));
        errors_.assign(values_.size(), HUGE_VAL);
        places_.resize(values_.size());
        std::iota(places_.begin(), places_.end(), 0);
        if (width_ % 2 == 0) {
            unzippedValues_ = unzipped<float>(values_, width_);
            unzippedPlaces_ = unzipped<int64_t>(places_, width_);
        }
    }

    void lookIn(const FloatArray& other) {
        const int64_t width = other.shape.back();
        cover(values_, places_, width_, other.values, width);
        if (width_ % 2 == 0) cover(unzippedValues_, unzippedPlaces_, width_ / 2, other.values, width);
        if (width % 2 == 0 && pieceFor(width_, width / 2) > 0)
            cover(values_, places_, width_, unzipped<float>(other.values, width), width / 2);
    }

    float distance() const {
        double sum = 0;
        for (size_t index = 0; index < values_.size(); ++index) {
            const double ofRow = energies_[index / width_];
            sum += std::isinf(errors_[index]) ? 1.0 / static_cast<double>(width_) : errors_[index] / ofRow;
        }
        return static_cast<float>(std::sqrt(sum / static_cast<double>(energies_.size())));
    }

private:
    /// The longest that both kinds of row are made of, or 0.
    static int64_t pieceFor(int64_t width, int64_t otherWidth) {
        const int64_t piece = std::gcd(width, otherWidth);
        const bool isHalf = piece >= kShortestPiece / 2 && 2 * piece >= std::max(width, otherWidth);
        return piece >= kShortestPiece || width == otherWidth || isHalf ? piece : 0;
    }

    void cover(Line own, std::span<const int64_t> places, int64_t width, Line other, int64_t otherWidth) {
        const int64_t piece = pieceFor(width, otherWidth);
        if (piece == 0) return;
        const auto nearest = [&](int64_t number) {
            const Line wanted = own.subspan(number * piece, piece);
            const double usual =
                energies_[number * piece / width_] * static_cast<double>(piece) / static_cast<double>(width_);
            const double bound = reach_ * reach_ * std::max(energyOf(wanted), usual);
            double best = HUGE_VAL;
            for (int64_t at = 0; at < std::ssize(other) && best > 0; at += piece)
                best = std::min(best, squaresApart(wanted, other.subspan(at, piece), std::min(best, bound)));
            return best <= bound ? best : HUGE_VAL;
        };
        const int64_t count = std::ssize(own) / piece;
        bool isPromising = count <= kTrialPieces;
        for (int64_t trial = 0; trial < kTrialPieces && !isPromising; ++trial)
            isPromising = std::isfinite(nearest((trial * count / kTrialPieces + trial) % count));
        for (int64_t number = 0; number < count && isPromising; ++number) {
            const double each = nearest(number) / static_cast<double>(piece);
            for (const int64_t place : places.subspan(number * piece, piece))
                errors_[place] = std::min(errors_[place], each);
        }
    }

    int64_t width_;
    double reach_;
    std::vector<float> values_;
    std::vector<float> unzippedValues_;
    std::vector<int64_t> places_;
    std::vector<int64_t> unzippedPlaces_;
    std::vector<double> energies_;  // by row
    std::vector<double> errors_;
};

/// The factor by which `own` is `other` with its axes in this order.
std::optional<float> factorIn(Line own, Line other, const Shape& shape, std::span<const size_t> order,
                              float tolerance) {
    const Shape strides = rowMajorStrides(shape);
    const auto otherAt = [&](int64_t index) {
        int64_t place = 0;
        for (size_t axis = order.size(); axis-- > 0; index /= shape[order[axis]])
            place += index % shape[order[axis]] * strides[order[axis]];
        return other[place];
    };
    std::optional<float> factor;
    constexpr int64_t kFirstLook = 97;
    for (const int64_t stride : {std::ssize(own) / kFirstLook + 1, int64_t{1}}) {
        double both = 0;
        double ownSquares = 0;
        double otherSquares = 0;
        for (int64_t index = 0; index < std::ssize(own); index += stride) {
            const double x = own[index];
            const double y = otherAt(index);
            if (std::isfinite(x) != std::isfinite(y)) return std::nullopt;
            if (!std::isfinite(x)) continue;
            both += x * y;
            ownSquares += x * x;
            otherSquares += y * y;
        }
        if (ownSquares == 0 || otherSquares == 0) {
            if (ownSquares != otherSquares) return std::nullopt;
            factor = 1;
            continue;
        }
        const double most = stride > 1 ? 3 * tolerance : tolerance;
        if (1 - both * both / (ownSquares * otherSquares) > most * most + 1e-14) return std::nullopt;
        factor = static_cast<float>(both / otherSquares);
    }
    return factor;
}

std::optional<float> factorBetween(Line own, Line other, const Shape& shape, float tolerance) {
    constexpr size_t kMostAxes = 4;
    std::vector<size_t> order(shape.size());
    std::iota(order.begin(), order.end(), 0);
    std::optional<float> factor = factorIn(own, other, shape, order, tolerance);
    while (!factor && order.size() <= kMostAxes && std::ranges::next_permutation(order).found)
        factor = factorIn(own, other, shape, order, tolerance);
    return factor;
}

}  // namespace

float distanceAmong(const FloatArray& own, std::span<const FloatArray* const> others, float tolerance) {
    RowCover coverage(own, tolerance);
    float best = HUGE_VALF;
    for (const FloatArray* other : others) {
        if (other->values.size() == own.values.size() && other->shape != own.shape) {
            const double energy = std::max(energyOf(own.values), 1e-60);
            best =
                std::min(best, static_cast<float>(std::sqrt(squaresApart(own.values, other->values, energy) / energy)));
        }
        coverage.lookIn(*other);
        best = std::min(best, coverage.distance());
        if (best <= tolerance / 2) break;
    }
    return best;
}

std::optional<Arrangement> arrangementOf(const FloatArray& own, const FloatArray& other, float tolerance) {
    if (own.values.size() != other.values.size() || own.values.empty()) return std::nullopt;
    // Either may have the axes that the other has joined.
    const auto between = [&](Line x, Line y) -> std::optional<float> {
        if (own.shape.size() <= other.shape.size()) return factorBetween(x, y, other.shape, tolerance);
        const auto inverse = factorBetween(y, x, own.shape, tolerance);
        return inverse ? std::optional(1 / *inverse) : std::nullopt;
    };
    if (const auto factor = between(own.values, other.values)) return Arrangement{*factor};
    const int64_t width = std::min(own.shape.back(), other.shape.back());
    if (width % 2 != 0 || width < 4 || std::ssize(own.values) % width != 0) return std::nullopt;
    auto factor = between(unzipped<float>(own.values, width), other.values);
    if (!factor) factor = between(own.values, unzipped<float>(other.values, width));
    return factor ? std::optional(Arrangement{*factor, true}) : std::nullopt;
}

std::optional<Pairing> rotationBetween(const FloatArray& before, const FloatArray& after, float tolerance) {
    if (before.values.size() != after.values.size() || before.values.empty()) return std::nullopt;
    const int64_t width = std::min(before.shape.back(), after.shape.back());
    const double most = tolerance * tolerance * energyOf(before.values);
    if (width % 2 != 0 || width < 4 || std::ssize(before.values) % width != 0) return std::nullopt;
    const auto keepsLengths = [&](int64_t gap) {
        double apart = 0;
        for (int64_t index = 0; index < std::ssize(before.values); ++index) {
            if (index % width / gap % 2 != 0) continue;
            apart += std::pow(std::hypot(before.values[index], before.values[index + gap]) -
                                  std::hypot(after.values[index], after.values[index + gap]),
                              2);
        }
        return apart <= most;
    };
    const bool ofNeighbours = keepsLengths(1);
    if (ofNeighbours == keepsLengths(width / 2)) return std::nullopt;
    return ofNeighbours ? Pairing::Neighbours : Pairing::Halves;
}

std::optional<Frequency> frequencyBetween(const FloatArray& before, const FloatArray& after, Pairing pairing) {
    constexpr double kLeastAngle = 1e-4;
    constexpr double kMostAngle = 2;  // a faster pair may have gone round
    constexpr double kMostError = 0.02;
    const int64_t width = std::min(before.shape.back(), after.shape.back());
    const int64_t gap = pairing == Pairing::Halves ? width / 2 : 1;
    std::vector<std::pair<double, double>> points;  // i / n, and the logarithm of its angle
    for (int64_t pair = width / 2 - 1; pair >= 0; --pair) {
        const int64_t at = std::ssize(before.values) - width + (gap == 1 ? 2 * pair : pair);
        const auto valueIn = [&](const FloatArray& array) {
            return std::complex<double>(array.values[at], array.values[at + gap]);
        };
        const double angle = std::abs(std::arg(valueIn(after) / valueIn(before)));
        if (angle > kMostAngle || (!points.empty() && std::log(angle) < points.back().second)) break;
        if (angle > kLeastAngle)
            points.emplace_back(2.0 * static_cast<double>(pair) / static_cast<double>(width), std::log(angle));
    }
    if (points.size() < 3) return std::nullopt;
    const double slope = (points.back().second - points[0].second) / (points.back().first - points[0].first);
    const double start = points.back().second - slope * points.back().first;
    const auto isOnLine = [&](const auto& point) {
        return std::abs(start + slope * point.first - point.second) < kMostError;
    };
    return std::ranges::all_of(points, isOnLine) ? std::optional(Frequency{std::exp(-slope), std::exp(start)})
                                                 : std::nullopt;
}

}  // namespace genscope
