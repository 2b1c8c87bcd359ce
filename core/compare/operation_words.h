#pragma once

#include "core/compare/operations.h"

/// Operations in words, and the lines that a finding gives for one.
namespace genscope {

/// "`gelu` (model.py:12, in Feed.forward)"
std::string describeOperation(const Operation& operation);
/// "the output of model.layers.0.mlp.up_proj", or of the operation if it does not end a module.
std::string describeResult(const Frontier& run, Frontier::Index index);
/// Its arguments that are plain numbers.
std::vector<double> numbersOf(const Operation& operation);
std::string formatNumber(double value);

/// With its lines and its module.
OperationCause causeAt(const Operation& operation, std::string facts, std::string cause = "", std::string fix = "");
/// Puts the operation's lines after those that it has.
void addPlaces(OperationCause& cause, const Operation& operation);

}  // namespace genscope
