// The core does not link to protobuf, whose parser would also load all inline weights.
#include "files/model_files.h"

#include <cstdint>
#include <fstream>
#include <functional>

namespace oge {
namespace {

namespace fs = std::filesystem;

// Numbers of fields in onnx.proto.
constexpr uint64_t kGraph = 7, kInitializer = 5, kExternalData = 13, kKey = 1, kValue = 2;
constexpr uint64_t kLongestName = 4096;
/// Each writer puts the field ir_version first.
constexpr int kFirstByte = 0x08;

/// Reads protobuf's wire format. Anything else makes the stream fail.
class Reader {
 public:
  explicit Reader(std::istream& stream) : stream_(stream) {}

  /// Calls `read` with the number and size of each field of variable size in the next `size` bytes.
  /// What it leaves unread of that field is skipped.
  void fields(uint64_t size, const std::function<void(uint64_t, uint64_t)>& read) {
    const uint64_t end = position_ + size;
    while (stream_ && position_ < end) {
      const uint64_t tag = number(), kind = tag & 7U;
      const uint64_t length = kind == 0 || kind == 2 ? number() : kind == 1 ? 8 : 4;
      if (kind == 0) continue;
      if ((kind > 2 && kind != 5) || position_ > end || length > end - position_) break;
      const uint64_t next = position_ + length;
      if (kind == 2) read(tag >> 3U, length);
      skipTo(next);
    }
    if (position_ != end) stream_.setstate(std::ios::failbit);
  }

  std::string text(uint64_t size) {
    std::string letters(std::min(size, kLongestName), '\0');
    stream_.read(letters.data(), static_cast<std::streamsize>(letters.size()));
    position_ += letters.size();
    return letters;
  }

 private:
  uint64_t number() {
    uint64_t value = 0;
    for (unsigned shift = 0; shift < 64 && stream_; shift += 7) {
      const auto byte = static_cast<uint64_t>(stream_.get());
      ++position_;
      value |= (byte & 0x7fU) << shift;
      if ((byte & 0x80U) == 0) break;
    }
    return value;
  }

  /// A seek empties the stream's buffer, so it is kept for long ways.
  void skipTo(uint64_t next) {
    if (next - position_ > kLongestName) {
      stream_.seekg(static_cast<std::streamoff>(next));
    } else {
      stream_.ignore(static_cast<std::streamsize>(next - position_));
    }
    position_ = next;
  }

  std::istream& stream_;
  uint64_t position_ = 0;
};

}  // namespace

std::optional<std::set<std::string>> dataFilesOf(const fs::path& path) {
  std::error_code error;
  const uint64_t fileSize = fs::file_size(path, error);  // It fails for a pipe or a device.
  if (error) return std::nullopt;
  std::ifstream stream(path, std::ios::binary);
  if (stream.peek() != kFirstByte) return std::nullopt;

  Reader reader(stream);
  const auto forEach = [&](uint64_t wanted, uint64_t size, const auto& read) {
    reader.fields(size, [&](uint64_t field, uint64_t length) {
      if (field == wanted) read(length);
    });
  };
  std::optional<std::set<std::string>> names;
  const auto readEntry = [&](uint64_t size) {
    std::string key, value;
    reader.fields(size, [&](uint64_t field, uint64_t length) {
      if (field == kKey || field == kValue) (field == kKey ? key : value) = reader.text(length);
    });
    if (key == "location") names->insert(fs::path(value).lexically_normal().string());
  };
  forEach(kGraph, fileSize, [&](uint64_t graph) {
    names.emplace();
    forEach(kInitializer, graph,
            [&](uint64_t tensor) { forEach(kExternalData, tensor, readEntry); });
  });
  return stream ? names : std::nullopt;
}

}  // namespace oge
