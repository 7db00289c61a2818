// Python's way in. Buffers arrive as plain addresses, so that nothing here depends on torch.
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "attention.h"
#include "block_sums.h"
#include "convolution.h"
#include "linear.h"
#include "mailbox.h"
#include "product_server.h"
#include "recurrent.h"
#include "relative_attention.h"
#include "router.h"
#include "rowwise.h"
#include "sampler.h"
#include "scattered_reads.h"
#include "streams.h"

namespace nb = nanobind;
using namespace localmla;
using namespace nb::literals;

namespace {

struct Address {
  uintptr_t number;

  template <class T>
  operator T*() const {
    return reinterpret_cast<T*>(number);
  }
};

// What Python passes for a parameter of type T.
template <class T>
using Passed = std::conditional_t<std::is_pointer_v<T>, Address, T>;

using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

template <class Result, class... Parameters>
void define(nb::class_<Machine>& machine, const char* name,
            Result (*function)(Machine&, Parameters...)) {
  auto call = [function](Machine& self, Passed<Parameters>... arguments) {
    return function(self, arguments...);
  };
  machine.def(name, call, WithoutGil());
}

}  // namespace

template <>
struct nb::detail::type_caster<Address> {
  NB_TYPE_CASTER(Address, const_name("int"))

  template <class Flags>
  bool from_python(handle source, Flags, cleanup_list*) noexcept {
    return try_cast(source, value.number);
  }
};

static void define_ram_cache(nb::module_& module) {
  const nb::object model_error = nb::module_::import_("localmla.errors").attr("ModelError");
  nb::exception<ReadError>(module, "ReadError", model_error);
  nb::enum_<Form>(module, "Form")
      .value("plain", Form::plain)
      .value("signed_codes", Form::signed_codes)
      .value("nibbles", Form::nibbles)
      .value("blocks", Form::blocks);
  nb::class_<ModelFile>(module, "ModelFile")
      .def("__init__",
           [](ModelFile* self, int descriptor, bool is_direct, nb::bytes path, std::string title,
              uint64_t device, uint64_t inode, int64_t bytes, int64_t modified_ns) {
             new (self) ModelFile{descriptor, is_direct, path.c_str(), title,
                                  device,     inode,     bytes,        modified_ns};
           });
  nb::class_<Packing>(module, "Packing")
      .def(nb::init<Form, int, int, int, std::vector<std::pair<int, uint32_t>>>());
  nb::class_<ExpertFiles>(module, "ExpertFiles")
      .def(nb::init<std::vector<ModelFile>, std::vector<Packing>, Address, std::vector<int>, int>())
      .def(
          "read_experts",
          [](const ExpertFiles& self, int first, int count, Address slots, int64_t slot_bytes) {
            self.read_experts(first, count, slots, slot_bytes);
          },
          WithoutGil());
  nb::enum_<RamCache::Holder>(module, "Holder").value("python", RamCache::Holder::python);
  nb::enum_<RamCache::Access>(module, "Access").value("scan", RamCache::Access::scan);
  nb::class_<RamCache::Tables>(module, "CacheTables").def(nb::init<Address, Address>());
  nb::class_<RamCache::Place>(module, "Place").def(nb::init<int64_t, int>());
  nb::class_<RamCache>(module, "RamCache")
      .def(nb::init<ExpertFiles, RamCache::Tables, std::vector<RamCache::Place>, std::vector<int>,
                    int, std::vector<uintptr_t>, int>())
      .def("acquire", &RamCache::acquire, WithoutGil())
      .def("hold", &RamCache::hold)
      .def("release", &RamCache::release)
      .def("release_all", &RamCache::release_all)
      .def("wait", &RamCache::wait, WithoutGil())
      .def("age", &RamCache::age)
      .def("bytes_read", &RamCache::bytes_read)
      .def("list_for_device",
           [](RamCache& self, Address table, const std::vector<int64_t>& addresses) {
             self.list_for_device(table, addresses);
           })
      .def("next_conversion", &RamCache::next_conversion, WithoutGil())
      .def("finish_conversion", &RamCache::finish_conversion, WithoutGil())
      .def("stop", &RamCache::stop, WithoutGil());
  nb::class_<CachedLayer>(module, "CachedLayer")
      .def(nb::init<RamCache*, int, int>(), nb::keep_alive<1, 2>());
}

static void define_sparse_attention(nb::module_& module, nb::class_<Machine>& machine) {
  nb::class_<PooledCache>(module, "PooledCache").def(nb::init<Cache, Batch, int>());
  nb::class_<Compressor>(module, "Compressor")
      .def(nb::init<Rope, int, Norm, Address, Address, bool, bool>());
  nb::class_<IndexHeads>(module, "IndexHeads").def(nb::init<int, Rope, int, Norm>());
  nb::class_<Selection>(module, "Selection").def(nb::init<Address, int, int>());
  define(machine, "compress", compress);
  define(machine, "select_keys", select_keys);
  nb::class_<CompressedHeads>(module, "CompressedHeads")
      .def(nb::init<IndexHeads, int, float, Address>());
  define(machine, "compressed_attention", compressed_attention);
}

static void define_streams(nb::module_& module, nb::class_<Machine>& machine) {
  nb::class_<Streams>(module, "Streams").def(nb::init<int, int>());
  nb::class_<NgramNorms>(module, "NgramNorms").def(nb::init<Norm, Norm, Norm>());
  define(machine, "repeat", repeat);
  define(machine, "normalize_streams", normalize_streams);
  define(machine, "activate_low_rank", activate_low_rank);
  define(machine, "mean_of_gated", mean_of_gated);
  nb::class_<SinkhornMix>(module, "SinkhornMix").def(nb::init<Norm, Matrix, Address, int, float>());
  define(machine, "weigh_streams", weigh_streams);
  define(machine, "join_streams", join_streams);
  define(machine, "gate_ngrams", gate_ngrams);
  define(machine, "add_silu", add_silu);
  nb::class_<ScatteredReads>(module, "ScatteredReads")
      .def(nb::init<Address, int, int>())
      .def("announce", announce_reads, WithoutGil())
      .def(
          "read", [](ScatteredReads self, Address out) { return read_scattered(self, out); },
          WithoutGil());
}

NB_MODULE(_native, module) {
  nb::set_leak_warnings(false);  // a program may end with a model still loaded
  define_ram_cache(module);
#define ELEMENT_VALUE(name, ...) .value(#name, Element::name)
  nb::enum_<Element>(module, "Element") FOR_EACH_ELEMENT(ELEMENT_VALUE)
      FOR_EACH_BLOCK_TYPE(ELEMENT_VALUE);
#undef ELEMENT_VALUE
  nb::enum_<CacheType>(module, "CacheType")
      .value("float32", CacheType::float32)
      .value("bfloat16", CacheType::bfloat16)
      .value("fp8", CacheType::fp8);
  nb::enum_<Activation>(module, "Activation")
      .value("silu", Activation::silu)
      .value("gelu", Activation::gelu)
      .value("gelu_tanh", Activation::gelu_tanh)
      .value("relu", Activation::relu)
      .value("clamped_swiglu", Activation::clamped_swiglu)
      .value("softcapped_swiglu", Activation::softcapped_swiglu)
      .value("limited_swiglu", Activation::limited_swiglu)
      .value("relu_squared", Activation::relu_squared);

  nb::class_<Rows>(module, "Rows").def(nb::init<Address, int, ptrdiff_t>());
  nb::class_<Norm>(module, "Norm").def(nb::init<Address, float>());
  nb::class_<Matrix>(module, "Matrix")
      .def(nb::init<Address, Address, Address, Address, Address, int, int, Element, Element, int,
                    int>())
      .def("slice", &Matrix::slice);
  nb::class_<Cache>(module, "Cache").def(nb::init<Address, Address, CacheType, int, int, int>());
  nb::class_<Batch>(module, "Batch")
      .def(nb::init<std::vector<int>, Address, Address, Address, int>());
  nb::class_<Rope>(module, "Rope").def(nb::init<Address, int, bool>());
  nb::class_<LatentHeads>(module, "LatentHeads")
      .def(nb::init<int, int, int, Rope, float, Norm, Matrix, std::optional<Matrix>>(), "heads"_a,
           "nope_width"_a, "value_width"_a, "rope"_a, "scale"_a, "latent_norm"_a, "kv_up"_a,
           "transposed_keys"_a.none());
  nb::class_<GroupedHeads>(module, "GroupedHeads")
      .def(nb::init<int, int, Rope, float, Norm, Norm, bool, Address, Norm, Address, bool, bool>());
  nb::class_<RelativeHeads>(module, "RelativeHeads")
      .def(nb::init<int, int, float, float, float, float, int, Address, Address, Rows, Norm>());
  nb::class_<ShortConvolution>(module, "ShortConvolution").def(nb::init<Rows, int>());
  nb::class_<MessageGate>(module, "MessageGate").def(nb::init<Matrix, Matrix, float>());
  nb::class_<StateBatch>(module, "StateBatch").def(nb::init<std::vector<int>, Address, Address>());
  nb::class_<StateCache>(module, "StateCache").def(nb::init<Address, Address>());
  nb::class_<DeltaHeads>(module, "DeltaHeads")
      .def(nb::init<int, int, int, int, bool, Rows, Address, Address, Norm, bool, float>());
  nb::class_<MambaHeads>(module, "MambaHeads")
      .def(nb::init<int, int, int, int, Rows, Address, Address, Address, Address, Norm>());
  nb::class_<PostNorms>(module, "PostNorms").def(nb::init<Norm, std::vector<Norm>, float>());
  nb::class_<Router>(module, "Router")
      .def(nb::init<Matrix, Address, Address, Address, Address, bool, int, int, bool, float, bool,
                    Address>());
  nb::class_<Routing>(module, "Routing").def(nb::init<Address, Address, int>());
  nb::class_<MlpLayout>(module, "MlpLayout").def(nb::init<Matrix, Matrix, Matrix>());
  nb::class_<Mlps>(module, "Mlps")
      .def(nb::init<std::vector<MlpLayout>, std::vector<int>, Address, int, Address, Address,
                    std::optional<CachedLayer>>(),
           "layouts"_a, "layout_numbers"_a, "addresses"_a, "count"_a, "gate_up_biases"_a,
           "down_biases"_a, "cached"_a.none());
  nb::class_<FeedForward>(module, "FeedForward")
      .def(nb::init<Norm, Activation, float, std::optional<Mlps>, std::optional<Mlps>, Norm,
                    std::optional<Matrix>>(),
           "norm"_a, "activation"_a, "scale"_a, "dense"_a.none(), "experts"_a.none(),
           "dense_norm"_a, "dense_gate"_a.none());
  nb::class_<Mailbox>(module, "Mailbox")
      .def(nb::init<Address, Address, Rows, Rows, Routing, Address, Address>());

  module.def("instruction_sets", instruction_sets);
  nb::class_<Machine> machine(module, "Machine");
  machine.def(nb::init<int, const std::string&>());
  machine.def_rw("token_by_token", &Machine::token_by_token);
  define(machine, "embed", embed);
  define(machine, "normalize", normalize);
  define(machine, "project", project);
  define(machine, "add_projection", add_projection);
  define(machine, "add_bias", add_bias);
  define(machine, "add_normed", add_normed);
  define(machine, "cap", cap);
  define(machine, "latent_attention", latent_attention);
  define(machine, "grouped_attention", grouped_attention);
  define(machine, "gated_delta", gated_delta);
  define(machine, "mamba", mamba);
  define(machine, "relative_attention", relative_attention);
  define(machine, "convolve", convolve);
  define(machine, "mix_sums", mix_sums);
  define(machine, "gate_message", gate_message);
  define(machine, "route", route);
  define(machine, "add_feed_forward", add_feed_forward);
  define(machine, "feed_forward", feed_forward);
  define(machine, "sample", sample);
  define(machine, "gather", gather);
  define(machine, "read_memory", read_memory);
  define_sparse_attention(module, machine);
  define_streams(module, machine);

  nb::class_<ProductServer>(module, "ProductServer")
      .def(nb::init<Machine&, Address, Address, Address>(), nb::keep_alive<1, 2>())
      .def("add", &ProductServer::add)
      .def("stop", &ProductServer::stop);

  nb::class_<MailboxServer>(module, "MailboxServer")
      .def(nb::init<Machine&, Mailbox, std::vector<FeedForward>>(), nb::keep_alive<1, 2>())
      .def("expect", &MailboxServer::expect)
      .def("abandon", &MailboxServer::abandon)
      .def("await_idle", &MailboxServer::await_idle, WithoutGil())
      .def("take_failure", &MailboxServer::take_failure)
      .def("stop", &MailboxServer::stop, WithoutGil())
      .def("totals", &MailboxServer::totals);
}
