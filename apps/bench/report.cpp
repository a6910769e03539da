#include "bench/report.h"

#include <cmath>
#include <nlohmann/json.hpp>

#include "base/fail.h"
#include "base/portable.h"
#include "console.h"

namespace basalt::app {
namespace {

using Json = nlohmann::ordered_json;

std::string rounded(double value) {
  return str("{:.{}f}", value, value == std::floor(value) ? 0 : value < 1 ? 3 : value < 10 ? 2 : 1);
}

Json json_of(const Row& row) {
  Json result = {{"name", row.name}, {"us", row.seconds * 1e6}};
  for (const Figure& figure : row.figures) result[figure.key] = figure.value;
  if (!row.hash.empty()) result["hash"] = row.hash;
  if (!row.plan.empty()) result["plan"] = row.plan;
  for (const Row& detail : row.details) result["details"].push_back(json_of(detail));
  return result;
}

}  // namespace

std::string hash_of(std::span<const uint32_t> words) {
  uint64_t hash = 0;
  for (size_t i = 0; i < words.size(); ++i) hash += mix_bits(i << 32 | words[i]);
  return str("{:08x}", hash >> 32);
}

Report::Report(bool json, std::string device, std::vector<Figure> figures)
    : json_(json), device_(std::move(device)), figures_(std::move(figures)) {
  std::string line = device_;
  for (const Figure& figure : figures_) line += str("; {} {}", rounded(figure.value), figure.unit);
  show(line);
}

void Report::add(const Row& row) {
  show(row, "");
  rows_.push_back(row);
}

void Report::finish() const {
  if (!json_) return;
  Json report = {{"device", device_}};
  for (const Figure& figure : figures_) report[figure.key] = figure.value;
  for (const Row& row : rows_) report["results"].push_back(json_of(row));
  print(report.dump(2, ' ', false, Json::error_handler_t::replace) + "\n");
}

void Report::show(const std::string& line) const { json_ ? note(line) : print(line + "\n"); }

void Report::show(const Row& row, const std::string& indent) const {
  std::string line = str("{:44} {:>11} us", indent + row.name, rounded(row.seconds * 1e6));
  if (!row.hash.empty()) line += "  " + row.hash;
  for (const Figure& figure : row.figures) line += str(" {:>8} {}", rounded(figure.value), figure.unit);
  if (!row.plan.empty()) line += str("  [{}]", row.plan);
  show(line);
  for (const Row& detail : row.details) show(detail, indent + "  ");
}

}  // namespace basalt::app
