#include "io/npy.hpp"

#include <fcntl.h>

#include <algorithm>
#include <array>
#include <charconv>

#include "core/dtype.hpp"
#include "core/files.hpp"
#include "core/integers.hpp"
#include "core/naming.hpp"
#include "core/text.hpp"
#include "fusemm/error.hpp"

namespace fusemm::io {
namespace {

constexpr std::string_view kNpyMagic = "\x93NUMPY";
constexpr std::int64_t kMaxNpyHeaderBytes = 1 << 20;

struct NpyType {
  std::string_view code;
  DType dtype;
};

constexpr std::array<NpyType, 9> kNpyTypes = {{
    {"b1", DType::boolean},
    {"u1", DType::u8},
    {"i1", DType::i8},
    {"i2", DType::i16},
    {"i4", DType::i32},
    {"i8", DType::i64},
    {"f2", DType::f16},
    {"f4", DType::f32},
    {"f8", DType::f64},
}};

struct NpyHeader {
  DType dtype = DType::f32;
  bool is_big_endian = false;
  bool is_column_major = false;
  Dims shape;
};

/// Reads the Python literal {'descr': '<f4', 'fortran_order': False, 'shape': (2, 3)}, in any order.
class NpyHeaderParser {
 public:
  explicit NpyHeaderParser(std::string_view literal) : rest_(literal) {}

  NpyHeader parse() {
    constexpr std::array<std::string_view, 3> kKeys = {"descr", "fortran_order", "shape"};
    std::array<int, 3> seen{};
    sequence("{", "}", [&] {
      const int key = find_name("header key", printable(quoted()), kKeys);
      ++seen[key];
      expect(":");
      if (key == 0) read_type();
      if (key == 1) header_.is_column_major = flag();
      if (key == 2) sequence("(", ")", [&] { header_.shape.push_back(size()); });
    });
    if (seen != std::array{1, 1, 1}) fail("each of descr, fortran_order and shape once");
    if (!skip_space().empty()) fail("nothing more");
    return header_;
  }

 private:
  [[noreturn]] void fail(std::string_view wanted) const {
    throw InvalidArgument(
        text("its header should have {} at \"{}\"", wanted, printable(rest_.substr(0, 20))));
  }

  std::string_view skip_space() {
    rest_.remove_prefix(std::min(rest_.find_first_not_of(" \t\r\n"), rest_.size()));
    return rest_;
  }

  bool accept(std::string_view token) {
    if (!skip_space().starts_with(token)) return false;
    rest_.remove_prefix(token.size());
    return true;
  }

  void expect(std::string_view token) {
    if (!accept(token)) fail(text("'{}'", token));
  }

  template <class ReadItem>
  void sequence(std::string_view open, std::string_view close, ReadItem read_item) {
    expect(open);
    while (!accept(close)) {
      read_item();
      if (!accept(",")) return expect(close);
    }
  }

  std::string_view quoted() {
    const bool opens = skip_space().starts_with('\'') || rest_.starts_with('"');
    const std::size_t end = opens ? rest_.find(rest_[0], 1) : std::string_view::npos;
    if (end == std::string_view::npos) fail("a string");
    const std::string_view inside = rest_.substr(1, end - 1);
    rest_.remove_prefix(end + 1);
    return inside;
  }

  bool flag() {
    if (accept("True")) return true;
    if (!accept("False")) fail("True or False");
    return false;
  }

  std::int64_t size() {
    skip_space();
    std::int64_t number = 0;
    const auto [end, error] = std::from_chars(rest_.data(), rest_.data() + rest_.size(), number);
    if (error != std::errc() || number < 0) fail("a size");
    rest_.remove_prefix(end - rest_.data());
    accept("L");  // Python 2 wrote it.
    return number;
  }

  void read_type() {
    if (accept("[")) throw InvalidArgument("it holds records, not numbers");
    const std::string_view name = quoted();
    header_.is_big_endian = name.starts_with('>');
    const std::string_view code = name.substr(name.find_first_of("<>|=") == 0 ? 1 : 0);
    const auto* found = std::find_if(kNpyTypes.begin(), kNpyTypes.end(),
                                     [&](const NpyType& type) { return type.code == code; });
    if (found == kNpyTypes.end()) {
      throw InvalidArgument(text("its type is '{}', and the known ones are {}", printable(name),
                                 join(kNpyTypes, ", ", [](const NpyType& type) { return type.code; })));
    }
    header_.dtype = found->dtype;
  }

  std::string_view rest_;
  NpyHeader header_;
};

Array read_npy_file(const File& file) {
  const std::int64_t file_bytes = file.size();
  std::array<char, 12> start{};  // The magic, the version, and the header's length.
  if (file_bytes >= std::ssize(start)) file.read_at(0, start);
  if (!std::string_view(start.data(), start.size()).starts_with(kNpyMagic)) {
    throw InvalidArgument("it does not begin as a .npy file does");
  }
  const int major = static_cast<unsigned char>(start[6]);
  if (major < 1 || major > 3) throw InvalidArgument(text("its version is {}, and 1 to 3 are known", major));

  const int length_bytes = major == 1 ? 2 : 4;
  std::uint32_t length = 0;
  std::copy_n(&start[8], length_bytes, reinterpret_cast<char*>(&length));
  const std::int64_t data_offset = std::int64_t{8} + length_bytes + length;
  if (data_offset > file_bytes || length > kMaxNpyHeaderBytes) {
    throw InvalidArgument(text("its header claims {} bytes, in a file of {}", length, file_bytes));
  }
  std::string literal(length, '\0');
  file.read_at(8 + length_bytes, literal);
  const NpyHeader header = NpyHeaderParser(literal).parse();

  const std::int64_t element_bytes = bytes_of(header.dtype);
  if (const std::int64_t wanted = dense_bytes(header.shape, element_bytes);
      wanted != file_bytes - data_offset) {
    throw InvalidArgument(text("{} {} takes {} bytes, but {} follow the header", to_string(header.dtype),
                               to_string(header.shape), wanted, file_bytes - data_offset));
  }
  Array array(header.dtype, header.shape);
  file.read_at(data_offset, array.bytes);
  for (auto at = array.bytes.begin(); header.is_big_endian && at != array.bytes.end(); at += element_bytes) {
    std::reverse(at, at + element_bytes);
  }
  if (header.is_column_major) {
    Dims reversed = header.shape;
    std::reverse(reversed.begin(), reversed.end());
    array.strides = contiguous_strides(reversed);
    std::reverse(array.strides.begin(), array.strides.end());
  }
  return array;
}

std::string_view npy_code(DType dtype) {
  for (const NpyType& type : kNpyTypes) {
    if (type.dtype == dtype) return type.code;
  }
  throw InvalidArgument(
      text("a .npy file cannot hold {}: use a .safetensors file, or cast", to_string(dtype)));
}

}  // namespace

Array read_npy(const std::string& path) {
  const File file(path, O_RDONLY);
  return naming([&] { return text("cannot read '{}' as .npy: ", path); },
                [&] { return read_npy_file(file); });
}

bool is_npy(const std::string& path) {
  const File file(path, O_RDONLY);
  std::string start(std::min(file.size(), std::ssize(kNpyMagic)), '\0');
  file.read_at(0, start);
  return start == kNpyMagic;
}

void check_npy_type(DType dtype) { npy_code(dtype); }

void write_npy(NewFile& file, const TensorView& tensor) {
  constexpr std::int64_t kPrefixBytes = 10;
  constexpr std::int64_t kDataAlignment = 64;
  const std::string_view data = row_major_bytes(tensor);
  std::string header = text("{{'descr': '{}{}', 'fortran_order': False, 'shape': ({}{}), }}",
                            bytes_of(tensor.dtype) == 1 ? '|' : '<', npy_code(tensor.dtype),
                            join(tensor.shape, ", "), tensor.shape.size() == 1 ? "," : "");
  header.resize(round_up(kPrefixBytes + std::ssize(header) + 1, kDataAlignment) - kPrefixBytes, ' ');
  header.back() = '\n';
  const std::string version_and_length = {1, 0, static_cast<char>(header.size() & 0xff),
                                          static_cast<char>(header.size() >> 8)};
  file.write(text("{}{}{}", kNpyMagic, version_and_length, header));
  file.write(data);
}

}  // namespace fusemm::io
