#pragma once

#include <unistd.h>

#include <cstdint>
#include <functional>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "kernels/handle.hpp"

namespace dpo::test {

struct Request {
  std::string method;
  std::string path;
  std::string authorization;
  std::size_t from_byte = 0;
};

struct Reply {
  int status = 200;  ///< 0 hangs up, as a broken network would
  std::vector<std::string> headers;
  std::string body;
  std::size_t cut_after = std::string::npos;  ///< bytes of the body that are really sent
  bool stalls = false;                        ///< then stays silent until the client gives up
};

/// An HTTP server on a free port of 127.0.0.1, which answers one request at a time.
class LoopbackServer {
 public:
  explicit LoopbackServer(std::function<Reply(const Request&)> answer);
  ~LoopbackServer();
  LoopbackServer(const LoopbackServer&) = delete;
  LoopbackServer& operator=(const LoopbackServer&) = delete;

  [[nodiscard]] std::string url() const { return "http://127.0.0.1:" + std::to_string(port_); }
  /// The requests since the last call.
  std::vector<Request> take_requests();

 private:
  void serve(int connection);

  std::function<Reply(const Request&)> answer_;
  Handle<int, close, -1> socket_;
  std::uint16_t port_ = 0;
  std::mutex mutex_;
  std::vector<Request> requests_;
  std::thread thread_;
};

}  // namespace dpo::test
