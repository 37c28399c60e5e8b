// The GPU's byte movers. scripts/generate-ptx turns this into flashckpt/capture/cuda/kernels.ptx.
// It includes no header, so that NVRTC can compile it, and the tests can build it as plain C++.

using u8 = unsigned char;
using u32 = unsigned int;
using u64 = unsigned long long;
struct alignas(16) u128 {
  u32 words[4];
};

struct Row {
  u64 source, destination, size;
};

// These match capture/cuda/permutations.py. A logical address names a byte of a permuted tensor by its
// place in row-major order: the flag, then the tensor's number in the table of permutations, then the offset.
constexpr u64 kLogical = 1ull << 62;
constexpr int kOffsetBits = 40;
constexpr int kMostDimensions = 6;

struct Permutation {
  u64 address, element_size, dimensions;
  struct {
    u64 size, stride;  // in elements, of which the tensor has fewer than 2^32
  } from_innermost[kMostDimensions];
};

// The tables are in host memory, so a block reads its entry only once.
template <class Entry>
__device__ const Entry& fetch(const Entry* entry) {
  __shared__ u64 words[sizeof(Entry) / 8];
  for (u32 i = threadIdx.x; i < sizeof(Entry) / 8; i += blockDim.x) words[i] = reinterpret_cast<const u64*>(entry)[i];
  __syncthreads();
  return *reinterpret_cast<const Entry*>(words);
}

// Returns how many bytes fit in whole units.
template <class Unit>
__device__ u64 copy_units(u64 from, u64 to, u64 size) {
  for (u64 i = threadIdx.x; i < size / sizeof(Unit); i += blockDim.x) {
    reinterpret_cast<Unit*>(to)[i] = reinterpret_cast<const Unit*>(from)[i];
  }
  return size / sizeof(Unit) * sizeof(Unit);
}

__device__ inline void copy_plain(u64 from, u64 to, u64 size) {
  u64 done = 0;
  if ((from | to) % 16 == 0) {
    done = copy_units<u128>(from, to, size);
  } else if ((from | to) % 4 == 0) {
    done = copy_units<u32>(from, to, size);
  }
  copy_units<u8>(from + done, to + done, size - done);
}

// Neighbouring threads take neighbouring units of the plain side, which may lie across the link.
template <class Unit>
__device__ void permute_units(const Permutation& tensor, u64 offset, u64 plain, u64 size, bool into_tensor) {
  int element_bits = __ffs(u32(tensor.element_size)) - 1;
  for (u64 i = threadIdx.x; i < size / sizeof(Unit); i += blockDim.x) {
    u64 byte = offset + i * sizeof(Unit);
    u32 index = u32(byte >> element_bits), place = 0;
    for (u32 d = 0; d < tensor.dimensions; ++d) {
      u32 length = u32(tensor.from_innermost[d].size);
      place += index % length * u32(tensor.from_innermost[d].stride);
      index /= length;
    }
    u64 address = tensor.address + (u64(place) << element_bits) + (byte & (tensor.element_size - 1));
    Unit *inside = reinterpret_cast<Unit*>(address), *outside = reinterpret_cast<Unit*>(plain) + i;
    *(into_tensor ? inside : outside) = *(into_tensor ? outside : inside);
  }
}

__device__ inline void copy_permuted(const Permutation* permutations, u64 logical, u64 plain, u64 size,
                                     bool into_tensor) {
  const Permutation& tensor = fetch(permutations + ((logical - kLogical) >> kOffsetBits));
  u64 offset = logical & ((1ull << kOffsetBits) - 1);
  u64 bits = tensor.address | tensor.element_size | offset | plain | size;
  if (bits % 8 == 0) {
    permute_units<u64>(tensor, offset, plain, size, into_tensor);
  } else if (bits % 4 == 0) {
    permute_units<u32>(tensor, offset, plain, size, into_tensor);
  } else if (bits % 2 == 0) {
    permute_units<unsigned short>(tensor, offset, plain, size, into_tensor);
  } else {
    permute_units<u8>(tensor, offset, plain, size, into_tensor);
  }
}

// One block copies one row. The two bases are added to every row, so that one table serves any buffer.
extern "C" __global__ void __launch_bounds__(1024)
    copy_rows(const Row* table, u64 source_base, u64 destination_base, const Permutation* permutations) {
  const Row& row = fetch(table + blockIdx.x);
  u64 from = row.source + source_base, to = row.destination + destination_base;
  if ((from | to) & kLogical) {
    bool into_tensor = to & kLogical;
    copy_permuted(permutations, into_tensor ? to : from, into_tensor ? from : to, row.size, into_tensor);
  } else {
    copy_plain(from, to, row.size);
  }
}

// While it runs, the copy engine serves other streams.
extern "C" __global__ void pause_stream() {}
