#pragma once

#include <string>
#include <string_view>

namespace pdc {

// A job's secret. It can sign, but not be read.
class Key {
 public:
  static constexpr size_t kSignatureBytes = 32;

  Key() = default;
  Key(std::string secret, std::string origin)
      : secret_(std::move(secret)), origin_(std::move(origin)) {}

  // The variable or file that it came from, for messages.
  const std::string& origin() const { return origin_; }

  // HMAC-SHA256. Throws if there is no secret, and late in the process's exit.
  std::string sign(std::string_view message) const;
  bool has_signed(std::string_view message, std::string_view signature) const;

 private:
  std::string secret_;
  std::string origin_;
};

// An exit handler can sign only if it was registered after the first call of this.
void prepare_signing();

constexpr size_t kNonceBytes = 16;
// Bytes that nobody can foresee.
std::string make_nonce();

}  // namespace pdc
