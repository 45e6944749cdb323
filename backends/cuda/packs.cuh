// Loads, stores and conversions. CuPy compiles with -ftz=true, so those that must keep subnormals work on the bits.
#pragma once
#include "common.cuh"

DEVICE bool is_float(int type) { return type <= F16; }
DEVICE int width_of(int type) { return type == F32 || type == S32 ? 4 : type >= S8 ? 1 : 2; }

// ---- Elements as numbers

DEVICE int integer_of(unsigned bits, int type) {
    return type == S16 ? (short)bits : type == S8 ? (signed char)bits : (int)bits;
}

DEVICE real decode(unsigned bits, int type) {
    if (type == F16) return from_half(bits);
    if (is_float(type)) return __uint_as_float(type == BF16 ? bits << 16 : bits);
    return (real)integer_of(bits, type);
}

template <class T> DEVICE unsigned saturate(T value, int type) {
    T high = type == S32 ? 0x7fffffff : type == S16 ? 0x7fff : type == S8 ? 0x7f : 0xff;
    return (unsigned)lesser<T>(greater<T>(value, type == U8 ? 0 : -high - 1), high);
}

// Half to even, and saturating. NaN gives 0.
DEVICE int round_to_integer(float x) { return __float2int_rn(x); }
DEVICE int round_to_integer(double x) { return x == x ? __double2int_rn(x) : 0; }

DEVICE unsigned encode(real value, int type) {
    if (!is_float(type)) return saturate(round_to_integer(value), type);
    if (type == F16) return to_half((float)value);
    return type == F32 ? __float_as_uint((float)value) : to_bfloat((float)value);
}

// ---- Packs. One is taken apart only where it is used, so that a thread's loads are all in flight at once.

template <int COUNT> struct alignas(4 * COUNT) Words {
    unsigned words[COUNT];
};
using Pack = Words<PACK_BYTES / 4>;

DEVICE unsigned bits_of(const Pack &pack, int type, int lane) {
    int bits = 8 * width_of(type);
    return pack.words[lane * bits / 32] >> lane * bits % 32 & ~0u >> (32 - bits);
}

DEVICE real value_of(const Pack &pack, int type, int lane) { return decode(bits_of(pack, type, lane), type); }

// The lanes must be set in order.
DEVICE void set_bits(Pack &pack, int type, int lane, unsigned value) {
    int width = width_of(type), byte = lane * width % 4;
    unsigned &word = pack.words[lane * width / 4];
    if (!byte) word = value;
    else if (width == 2) word = halves(word, value);
    else word = __byte_perm(word, value, byte == 1 ? 0x40 : byte == 2 ? 0x410 : 0x4210);
}

// A word with these bits in every lane.
DEVICE unsigned repeated(unsigned bits, int type) {
    return width_of(type) == 4 ? bits : width_of(type) == 2 ? (bits & 0xffff) * 0x10001 : (bits & 0xff) * 0x1010101;
}

DEVICE void read_bytes(Pack &pack, const char *first, int bytes) {
    if (bytes == 16) pack = *(const Pack *)first;
    else if (bytes == 8) {
        Words<2> pair = *(const Words<2> *)first;
        EACH (i, 2) pack.words[i] = pair.words[i];
    } else if (bytes == 4) pack.words[0] = *(const unsigned *)first;
    else pack.words[0] = bytes == 2 ? *(const unsigned short *)first : *(const unsigned char *)first;
}

DEVICE void write_bytes(char *first, int bytes, const Pack &pack) {
    if (bytes == 16) *(Pack *)first = pack;
    else if (bytes == 8) *(Words<2> *)first = {{pack.words[0], pack.words[1]}};
    else if (bytes == 4) *(unsigned *)first = pack.words[0];
    else if (bytes == 2) *(unsigned short *)first = pack.words[0];
    else *(unsigned char *)first = pack.words[0];
}

// For several accesses near one another. Otherwise, each that has a condition reads the argument again.
template <class Byte> DEVICE Byte *address_of(Byte *base, int type, i64 at) {
    return in_registers(base + at * width_of(type));
}

// Where it is not wanted, nothing is read and every word is `fill`.
DEVICE Pack fetch(const char *base, int type, Index at, int lanes = 1, bool is_wanted = true, unsigned fill = 0) {
    Pack pack = {{fill, fill, fill, fill}}, one;
    int width = width_of(type);
    if (is_aligned || lanes == 1) {
        if (is_wanted) read_bytes(pack, base + (i64)at * width, lanes * width);
    } else if (is_wanted) {
        EACH (i, lanes) read_bytes(one, base + ((i64)at + i) * width, width), set_bits(pack, type, i, one.words[0]);
    }
    return pack;
}

DEVICE void put(char *base, int type, Index at, int lanes, const Pack &pack) {
    int width = width_of(type);
    if (is_aligned) write_bytes(base + (i64)at * width, lanes * width, pack);
    else
        EACH (i, lanes) write_bytes(base + ((i64)at + i) * width, width, {{bits_of(pack, type, i)}});
}

// `bits` is a function of the lane.
template <class Bits> DEVICE Pack pack_of(int type, int lanes, Bits bits) {
    Pack pack = {};
    EACH (i, lanes) set_bits(pack, type, i, bits(i));
    return pack;
}

template <class Bits> DEVICE void store_bits(char *base, int type, Index at, int lanes, Bits bits) {
    put(base, type, at, lanes, pack_of(type, lanes, bits));
}

DEVICE void store(char *base, int type, Index at, int lanes, const real *values) {
    store_bits(base, type, at, lanes, [&](int i) { return encode(values[i], type); });
}

DEVICE real load(const char *base, int type, Index at) { return value_of(fetch(base, type, at), type, 0); }
DEVICE void store(char *base, int type, Index at, real value) { store(base, type, at, 1, &value); }
