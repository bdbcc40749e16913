// A torch tensor of up to three dims, passed by value. It needs none of CUDA's headers, so NVRTC alone builds it.
using i64 = long long;
using u64 = unsigned long long;

enum Dtype : i64 { kFloat32, kBfloat16, kFloat16, kInt64 };  // as in launch.py

__device__ inline float infinity() { return __uint_as_float(0x7f800000); }

__device__ inline float from_half(unsigned bits) {
  unsigned magnitude = bits & 0x7fff;
  float size = magnitude < 0x400 ? magnitude * 0x1p-24f
                                 : __uint_as_float((magnitude << 13) + ((magnitude < 0x7c00 ? 112 : 224) << 23));
  return bits >> 15 ? -size : size;
}

struct View {
  void* data;
  i64 shape[3], stride[3];  // in elements
  Dtype dtype;

  template <class T>
  __device__ T& at(i64 i, i64 j = 0, i64 k = 0) const {
    return static_cast<T*>(data)[i * stride[0] + j * stride[1] + k * stride[2]];
  }
  __device__ i64& integer(i64 i, i64 j = 0, i64 k = 0) const { return at<i64>(i, j, k); }
  __device__ float& real(i64 i, i64 j = 0) const { return at<float>(i, j); }

  // An element of any floating type.
  __device__ float as_float(i64 i, i64 j) const {
    if (dtype == kFloat32) return real(i, j);
    unsigned bits = at<unsigned short>(i, j);
    return dtype == kBfloat16 ? __uint_as_float(bits << 16) : from_half(bits);
  }
};
