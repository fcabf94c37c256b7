#include "io/hub/checksum.hpp"

#include <fmt/core.h>
#include <openssl/evp.h>

#include <array>
#include <fstream>
#include <stdexcept>
#include <vector>

#include "kernels/handle.hpp"

namespace dpo {
namespace {

std::string digest(const EVP_MD* method, const std::string& prefix, const std::filesystem::path& file) {
  const Handle<EVP_MD_CTX*, EVP_MD_CTX_free> context(EVP_MD_CTX_new());
  if (EVP_DigestInit_ex(context.get(), method, nullptr) != 1) throw std::runtime_error("OpenSSL cannot hash a file");
  EVP_DigestUpdate(context.get(), prefix.data(), prefix.size());
  std::ifstream in(file, std::ios::binary);
  for (std::vector<char> piece(1 << 20); in;) {
    in.read(piece.data(), std::ssize(piece));
    EVP_DigestUpdate(context.get(), piece.data(), in.gcount());
  }
  std::array<unsigned char, EVP_MAX_MD_SIZE> bytes{};
  unsigned int count = 0;
  EVP_DigestFinal_ex(context.get(), bytes.data(), &count);
  std::string hex;
  for (unsigned int i = 0; i < count; ++i) hex += fmt::format("{:02x}", bytes[i]);
  return hex;
}

}  // namespace

bool agrees_with_tag(const std::filesystem::path& file, const std::string& etag) {
  if (etag.find_first_not_of("0123456789abcdef") != std::string::npos) return true;
  if (etag.size() == 64) return digest(EVP_sha256(), "", file) == etag;
  if (etag.size() != 40) return true;
  const std::string git_header = fmt::format("blob {}", std::filesystem::file_size(file)) + '\0';
  // Some mirrors tag a file with the SHA-1 of its bare content.
  return digest(EVP_sha1(), git_header, file) == etag || digest(EVP_sha1(), "", file) == etag;
}

}  // namespace dpo
