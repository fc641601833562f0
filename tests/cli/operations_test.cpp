// How flags and manifests describe the operations. Nothing here needs a kernel.

#include "io/matrix_file.h"
#include "maskforge/patterns.h"
#include "runtime/engine/miss_file.h"
#include "support/site.h"

namespace maskforge::test {
namespace {

struct Masks : Site {
  std::vector<Mask> masks{patterns::uniform({64, 64}, {16, 16}, 0.5, 1),
                          patterns::uniform({64, 64}, {16, 16}, 0.25, 2)};
  std::string a = file("a.npy", masks[0]);
  std::string b = file("b.npy", masks[1]);

  std::string file(const std::string& name, const Mask& mask) const {
    write_mask(scratch / name, mask, false);
    return scratch / name;
  }

  // The problems that `tune` would take on.
  std::vector<LoggedMiss> problems(const Words& words) const {
    const std::string path = scratch / "misses.jsonl";
    std::filesystem::remove(path);
    const Outcome outcome =
        run_simulated(tune(words + Words{"--check", "--miss-file", path, "--batch", "1"}));
    CAPTURE(words, outcome.err);
    REQUIRE(outcome.status == 1);
    return parse_misses(Lines(MappedFile(path))).misses;
  }

  std::string described(const Words& words) const {
    std::string text;
    for (const LoggedMiss& miss : problems(words)) {
      text += fmt::format("{} {} of {}; ", miss.key.operation, miss.key.parameters,
                          miss.problem.operation->masks().size());
    }
    return text;
  }

  std::string refusal(const Words& words) const {
    const Outcome outcome = run_simulated(words + Words{"--batch", "1"});
    CAPTURE(words);
    CHECK(outcome.status == 2);
    return outcome.err;
  }
};

}  // namespace

TEST_CASE_METHOD(Masks, "flags give each operation's parameters and passes", "[cli]") {
  CHECK(described({a, "--quantization=int4", "--zero-points"}) ==
        R"(linear {"dtype":"bf16","group":128,"quantization":"int4","zero_points":true} of 1; )");
  CHECK(described({a, "--quantization=fp8", "--fp8-output"}) ==
        R"(linear {"dtype":"bf16","fp8_output":true,"quantization":"fp8"} of 1; )");
  CHECK(described({a, "--live", "--passes=weight_gradient"}) ==
        R"(linear_dw {"dtype":"bf16","live":true} of 1; )");
  CHECK(described({a, b, "--op=gated", "--activation=silu"}) ==
        R"(linear {"activation":"silu","dtype":"bf16","gated":true} of 2; )");
  CHECK(described({a, b, "--op=experts", "--passes=backward", "--f32-gradient"}) ==
        R"(linear_dx {"dtype":"bf16","experts":2} of 2; )"
        R"(linear_dw {"dtype":"bf16","experts":2,"f32_gradient":true} of 2; )");
  CHECK(described({"--shape=32x64", "--block=16", "--op=experts", "--experts=3", "--gated"}) ==
        R"(linear {"dtype":"bf16","experts":3,"gated":true} of 6; )");
  CHECK(
      described({a, b, "--op=attention", "--device-masks"}) ==
      R"(attention {"dtype":"bf16","head_size":128,"heads":2,"key_heads":2,"source":"device"} of 2; )");
  CHECK(described({a, "--op=attention", "--heads=4", "--key-heads=2", "--head-size=64",
                   "--window=9", "--sinks=2", "--page-size=16"}) ==
        R"(attention_decode {"dtype":"bf16","head_size":64,"heads":4,"key_heads":2,)"
        R"("page_size":16,"queries":1,"sinks":2,"window":9} of 1; )");
}

TEST_CASE_METHOD(Masks, "gated layers and experts take a bias, by flag or by manifest", "[cli]") {
  const std::string gated = R"(linear {"bias":true,"dtype":"bf16","gated":true} of 2; )";
  const std::string experts = R"(linear {"bias":true,"dtype":"bf16","experts":2} of 2; )"
                              R"(linear_dx {"dtype":"bf16","experts":2} of 2; )"
                              R"(linear_dw {"dtype":"bf16","experts":2} of 2; )";
  CHECK(described({a, b, "--op=gated", "--bias"}) == gated);
  CHECK(described({a, b, "--op=experts", "--bias", "--passes=forward,backward"}) == experts);
  CHECK(described({scratch.write("m.json", R"({"defaults": {"bias": true}, "layers": [
      {"name": "g", "op": "gated", "masks": ["a.npy", "b.npy"]},
      {"name": "e", "op": "experts", "masks": ["a.npy", "b.npy"], "passes": ["forward", "backward"]}
      ]})")}) == gated + experts);
}

TEST_CASE_METHOD(Site, "run adds a gated layer's bias to G and then to U", "[cli]") {
  const Words files{scratch.write_npy("g.npy", {2, 2}, {1, 2, 3, 4}),
                    scratch.write_npy("u.npy", {2, 2}, {2, 1, 1, 2}), "--op=gated", "--block=2",
                    "--activation=relu"};
  const std::string manifest = scratch.write("m.json", R"({"layers": [{"name": "m", "op": "gated",
      "masks": ["g.npy", "u.npy"], "block": 2, "activation": "relu", "bias": true}]})");
  output_of(tune(files + Words{"--bias", "--batch=1", "--verify"}));

  const Words command{"run",  "--input",         scratch.write_npy("x.npy", {2}, {1, 1}),
                      "-o",   scratch / "y.npy", "--on-miss=fail",
                      "--db", database};
  const Words bias{"--bias", scratch.write_npy("b.npy", {4}, {1, -2, 10, 20})};
  for (const Words& source : {files, Words{manifest}}) {
    output_of(command + source + bias);
    CHECK(read_npy(scratch / "y.npy") == std::vector<double>{4 * 13, 5 * 23});
  }
  CHECK_CONTAINS(run_simulated(command + files + Words{"--bias", scratch / "x.npy"}).err,
                 "must be (4)");
  CHECK_CONTAINS(run_simulated(command + Words{manifest}).err, "give it with --bias");
}

TEST_CASE_METHOD(Site, "run takes the operands of a norm and of RoPE, and no others", "[cli]") {
  const Words plain{"run",
                    scratch.write_npy("w.npy", {6, 2}, {1, 0, 0, 1, 2, 0, 0, 2, 3, 0, 0, 3}),
                    "--block=2",
                    "--input",
                    scratch.write_npy("x.npy", {2}, {0.5, -0.5}),
                    "-o",
                    scratch / "y.npy",
                    "--dtype=f16",
                    "--db",
                    database};
  const Words norm{"--norm=rms", "--norm-weight", scratch.write_npy("g.npy", {2}, {2, 4})};
  const Words rope{"--rope-heads=1", "--rope-key-heads=1",
                   "--cos",          scratch.write_npy("cos.npy", {1, 2}, {0, 0}),
                   "--sin",          scratch.write_npy("sin.npy", {1, 2}, {1, 1})};
  output_of(plain + norm + rope + Words{"--epsilon=0.75"});
  CHECK(read_npy(scratch / "y.npy") == std::vector<double>{2, 1, 4, 2, 3, -6});

  CHECK_CONTAINS(run_simulated(plain + norm).err, "the layer needs --epsilon");
  CHECK_CONTAINS(run_simulated(plain + Words{"--norm=rms"}).err, "the layer needs --norm-weight");
  CHECK_CONTAINS(run_simulated(plain + rope + Words{"--epsilon=1e-5"}).err,
                 "has no use for --epsilon");
}

TEST_CASE_METHOD(Site, "one run begins a norm, and the next ends it", "[cli]") {
  const auto run_on = [&](const std::string& input, const char* dtype = "--dtype=bf16") {
    return Words{"run",
                 scratch.write_npy("w.npy", {2, 2}, {2, 0, 0, 2}),
                 "--block=2",
                 "--input",
                 input,
                 "-o",
                 scratch / "y.npy",
                 dtype,
                 "--db",
                 database};
  };
  const std::string x = scratch.write_npy("x.npy", {1, 2}, {0.5, -0.5});
  const Words begin{"--next-norm=rms", "--next-weight",   scratch.write_npy("g.npy", {2}, {2, 4}),
                    "--y-statistics",  scratch / "s.npy", "--weighted"};
  output_of(run_on(x) + begin + Words{scratch / "z.npy"});
  CHECK(read_npy(scratch / "z.npy") == std::vector<double>{2, -4});
  CHECK(read_npy(scratch / "s.npy") == std::vector<double>{2});
  output_of(run_on(scratch / "z.npy") + Words{"--norm=rms", "--norm-deferred", "--epsilon=1",
                                              "--x-statistics",
                                              scratch.write_npy("s.npy", {1, 1}, {6})});
  CHECK(read_npy(scratch / "y.npy") == std::vector<double>{2, -4});

  CHECK_CONTAINS(run_simulated(run_on(x) + begin + Words{scratch / "y.npy"}).err, "two outputs");
  CHECK_CONTAINS(run_simulated(run_on(x, "--dtype=f16") + begin + Words{scratch / "z.npy"}).err,
                 "needs bf16 or f32");
}

TEST_CASE_METHOD(Site, "a new name must be UTF-8, and an old one is exported as it is", "[cli]") {
  const std::string name = "gr\xf6\xdf";
  const std::string file = scratch / (name + ".npy");
  std::filesystem::copy_file(layer(1), file);
  Words request = run(1);
  request[1] = file;
  for (const Words& words : {tune({file, "--batch=1"}), request}) {
    const Outcome outcome = run_simulated(words);
    CHECK(outcome.status == 2);
    CHECK_CONTAINS(outcome.err, "is not UTF-8; rename");
  }
  CHECK_FALSE(std::filesystem::exists(database));

  // Release 0.1 stored any name.
  output_of(tune({1}, "1"));
  const auto store = Store::open_to_write(database);
  store->put_names(store->keys().at(0), std::array{name});
  CHECK_CONTAINS(output_of(db({"export"})), R"("gr\\xf6\\xdf")");
  CHECK_CONTAINS(output_of(db({"export", "--format=csv"})), name);
  output_of(db({"export", file, "--block=4", "-o", scratch / "out.db"}));
  CHECK(Store::open_to_read(scratch / "out.db")->entries().at(0).names == Words{name, "layer1"});
}

TEST_CASE_METHOD(Masks, "a layer's masks keep their order, and share one block", "[cli]") {
  const std::vector repeated{masks[1], masks[0], masks[1], masks[0]};
  const std::string manifest = scratch.write("m.json", R"({"layers": [
      {"name": "e", "op": "experts", "gated": true, "experts": 2, "masks": ["b.npy", "a.npy"]},
      {"name": "g", "op": "gated", "masks": ["a.npy", "b.npy"], "shards": 2, "block": 16}]})");
  const std::vector<LoggedMiss> listed = problems({manifest});
  REQUIRE(listed.size() == 3);
  CHECK(listed[0].key.mask_hash == Key::hash_of(repeated));
  CHECK((listed[0].key == problems({b, a, "--op=experts", "--gated", "--experts=2"})[0].key));
  CHECK(listed[2].name == "g/1");
  CHECK(listed[2].key.mask_hash == Key::hash_of(std::array{masks[0].slice(Axis::rows, {32, 64}),
                                                           masks[1].slice(Axis::rows, {32, 64})}));

  CHECK(problems({"--shape=32x48", "--op=experts"})[0].key.mask_hash ==
        Mask({32, 48}, {32, 48}, {0, 1}, {0}).hash());

  const std::string coarse = file("c.npy", Mask({64, 64}, {32, 32}, {0, 1, 2}, {0, 1}));
  for (const Mask& mask : problems({coarse, a, "--op=gated"})[0].problem.operation->masks())
    CHECK(mask.block() == Shape{16, 16});
}

TEST_CASE_METHOD(Masks, "what does not apply to an operation is refused", "[cli]") {
  const std::vector<std::pair<Words, std::string>> cases{
      {{a, "--heads=2"}, "--heads does not apply to the operation linear, but to attention"},
      {{a, "--op=attention", "--bias"}, "--bias does not apply to the operation attention"},
      {{a, b, "--op=experts", "--residual"}, "--residual does not apply"},
      {{a, b, "--op=gated", "--fp8-output"}, "--fp8-output does not apply"},
      {{a, "--group=32"}, "apply to int8 and int4"},
      {{a, "--op=gated"}, "a gated layer has two masks, G and then U, but 1 is given"},
      {{a, b, a, "--op=experts", "--gated"}, "two masks each"},
      {{a, b, "--op=experts", "--experts=3"}, "there are 3 experts, but masks for 2"},
      {{a, "--passes=backward"}, "no pass backward, unless it is live"},
      {{a, "--op=experts", "--passes=decode"}, "the operation experts has no pass decode"},
      {{a, "--op=attention", "--passes=decode"}, "decoding needs a page size"},
      {{a, "--op=attention", "--queries=2"}, "apply only to the pass decode"},
      {{a, "--op=attention", "--live", "--device-masks"}, "either live or on the device"},
      {{a, "--op=attention", "--head-size=40"}, "multiples of 16 up to 256"},
      {{scratch / "", "--op=attention"}, "each must be FILE or FILE:TENSOR"},
      {{"--shape=64", "--op=attention"}, "needs a block"},
      {{a, "--shape=64", "--block=16"}, "either paths or --shape"}};
  for (const auto& [words, message] : cases) CHECK_CONTAINS(refusal(tune(words)), message);
  CHECK_CONTAINS(refusal({"emit", a, b, "--arch=sm_80"}), "a linear layer has one mask");
  CHECK_CONTAINS(refusal({"emit", a, "--arch=sm_80", "--live", "--pass=backward"}), "is two");
  CHECK_CONTAINS(refusal({"run", a, "--op=experts", "--input", a, "-o", scratch / "y.npy"}),
                 "run computes linear and gated layers");
  CHECK_FALSE(std::filesystem::exists(database));
}

}  // namespace maskforge::test
