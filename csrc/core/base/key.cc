#include "core/base/key.h"

#include <openssl/crypto.h>
#include <openssl/hmac.h>
#include <pthread.h>
#include <unistd.h>

#include <cstdlib>
#include <mutex>

#include "core/base/error.h"

namespace pdc {
namespace {

// Our threads go on while the process forks or exits. A child must not inherit libcrypto's locks
// held, and libcrypto frees its state in an exit handler.
std::mutex crypto_mutex;
bool is_crypto_closed = false;

// Empty if libcrypto fails.
std::string hmac_sha256(const std::string& secret, std::string_view message) {
  unsigned char signature[Key::kSignatureBytes];
  // Paddle 2.6.2 exports an OpenSSL 1.1 of its own, which may serve these calls. Both versions have
  // them, whereas a call that only OpenSSL 3 has would be given the other's objects.
  if (!HMAC(EVP_sha256(), secret.data(), secret.size(),
            reinterpret_cast<const unsigned char*>(message.data()), message.size(), signature,
            nullptr)) {
    return {};
  }
  return {std::begin(signature), std::end(signature)};
}

}  // namespace

void prepare_signing() {
  static std::once_flag once;
  std::call_once(once, [] {
    hmac_sha256("libcrypto now registers its exit handler", "which will run after ours");
    std::atexit([] {
      std::lock_guard lock(crypto_mutex);
      is_crypto_closed = true;
    });
    const auto unlock = [] { crypto_mutex.unlock(); };
    pthread_atfork([] { crypto_mutex.lock(); }, unlock, unlock);
  });
}

std::string Key::sign(std::string_view message) const {
  if (secret_.empty()) throw std::logic_error("the job has no key");
  prepare_signing();
  std::lock_guard lock(crypto_mutex);
  if (is_crypto_closed) throw CommunicationError("this process is exiting.");
  std::string signature = hmac_sha256(secret_, message);
  if (signature.empty()) {
    throw CommunicationError(
        "libcrypto cannot compute HMAC-SHA256. Check its configuration, or OPENSSL_CONF.");
  }
  return signature;
}

bool Key::has_signed(std::string_view message, std::string_view signature) const {
  return signature.size() == kSignatureBytes &&
         CRYPTO_memcmp(sign(message).data(), signature.data(), kSignatureBytes) == 0;
}

std::string make_nonce() {
  std::string nonce(kNonceBytes, 0);
  checked(getentropy(nonce.data(), nonce.size()), "get random bytes");
  return nonce;
}

}  // namespace pdc
