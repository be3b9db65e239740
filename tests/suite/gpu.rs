//! The same promises on CUDA. Several ranks share a GPU if they must, which proves results and nothing about speed.

use candle_core::{DType, Tensor};
use candle_zero::{Engine, Group, Stage, Unit, Weights, ZeroConfig};
use serde_json::json;

use crate::reference::{MAIN_CASES, RECIPE, check, layout};
use crate::support::*;
use crate::training::Data;
use crate::{memory, offload};

fn check_f32(name: &str, layout: String) {
    check(name, &format!("--device cuda --dtype f32 {layout}"));
}

fn check_every_placement(name: &str, ranks: usize) {
    let (places, disk) = (["none", "cpu", "nvme"], offload::disk());
    for (optimizer, param) in places.into_iter().flat_map(|first| places.map(|second| (first, second))).skip(1) {
        check_f32(name, format!("{} {}", layout(3, ranks, true, false), offload::flags(optimizer, param, &disk)));
    }
}

/// A test for each case, so that they run side by side: starting NCCL takes seconds.
macro_rules! reference_tests {
    ($($name:ident: $stage_on_two:literal, $stage_on_three:literal;)*) => {$(
        mod $name {
            use super::*;

            #[test]
            fn one_rank() {
                check_f32(stringify!($name), layout(3, 1, false, false));
                check_f32(stringify!($name), layout(0, 1, true, true));
            }

            #[test]
            fn two_nccl_ranks() {
                check_f32(stringify!($name), layout(3, 2, false, false));
                check_f32(stringify!($name), layout($stage_on_two, 2, true, true));
            }

            #[test]
            fn offloaded_on_one_rank() {
                check_every_placement(stringify!($name), 1);
            }

            #[test]
            fn offloaded_on_two_ranks() {
                check_every_placement(stringify!($name), 2);
            }

            #[test]
            fn offloaded_on_three_ranks() {
                check_every_placement(stringify!($name), 3);
            }

            #[test]
            fn three_nccl_ranks() {
                check_f32(stringify!($name), layout(3, 3, true, true));
                check_f32(stringify!($name), layout($stage_on_three, 3, false, false));
            }
        }
    )*};
}

reference_tests! {
    llama: 0, 1;
    llama_tied: 1, 2;
    t5: 2, 0;
    t5_gated: 1, 2;
}

#[test]
fn the_optimizer_is_offloaded_at_stages_1_and_2() {
    for stage in [1, 2] {
        check_f32("t5", format!("{} --offload-optimizer cpu", layout(stage, 2, true, false)));
    }
}

#[test]
fn large_units_are_offloaded_in_chunks() {
    let (on_gpu, disk) = ("--device cuda --dtype f32 --ranks 1", offload::disk());
    offload::assert_large_units_match(on_gpu, &format!("{on_gpu} {}", offload::flags("cpu", "nvme", &disk)));
}

/// Layers of four chunks, which the GPU and the host share. The backward is long enough for some to be deferred.
#[test]
fn an_update_that_is_shared_and_deferred_has_the_bits_of_a_resident_one() {
    let (model, data) = (memory::llama(3, 2048, 256), memory::rows(8, 2048));
    let common = "--device cuda --from-scratch --max-steps 6 --per-device-train-batch-size 8 --learning-rate 1e-3 \
        --max-grad-norm 0.1 --save-dtype f32";
    let (optimizer, both) = ("--offload-optimizer cpu", "--offload-optimizer cpu --offload-param cpu");
    let first = format!("{both} --offload-share 0.5 --offload-first-layers");
    for (kind, placements) in [
        ("--ranks 1", &[optimizer, both, &format!("{both} --host-only-update"), &first][..]),
        ("--ranks 2", &[both]),
        ("--ranks 1 --dtype f32", &[both]),
        ("--ranks 1 --fp8", &[both]),
        ("--ranks 1 --optim adamw_bf16", &[both]),
    ] {
        let train = |placement| Trained::new(model.path(), &data.path(), &format!("{common} {kind} {placement}"));
        let resident = train("");
        let expected = resident.weights();
        for &placement in placements {
            let offloaded = train(placement);
            assert_eq!(offloaded.series("loss"), resident.series("loss"), "{kind} {placement}");
            for (name, weight) in offloaded.weights() {
                let [own, expected] = [&weight, &expected[&name]].map(|all| all.flatten_all()?.to_vec1::<f32>());
                assert!(own.unwrap() == expected.unwrap(), "{kind} {placement}: {name}");
            }
        }
    }
}

/// C functions that answer in place of the driver's.
pub struct Preloaded(tempfile::TempDir);

impl Preloaded {
    pub fn new(source: &str) -> Self {
        let folder = tempfile::TempDir::new().unwrap();
        std::fs::write(folder.path().join("driver.c"), source).unwrap();
        let mut compile = std::process::Command::new("cc");
        run(compile.args(["-shared", "-fPIC", "-o", "driver.so", "driver.c"]).current_dir(&folder)).success();
        Self(folder)
    }

    pub fn run(&self, command: &mut std::process::Command) -> Exit {
        run(command.env("LD_PRELOAD", self.0.path().join("driver.so")))
    }
}

/// A privileged process may pin without limit, so a library in front of the driver refuses in its place.
#[test]
fn memory_that_cannot_be_pinned_gives_the_same_result_and_one_notice() {
    let driver = Preloaded::new("int cuMemHostRegister_v2(void) { return 2; /* out of memory */ }");
    let offloaded = "--offload-optimizer cpu --offload-param cpu --offload-activations cpu";
    let flags = format!("{RECIPE} --device cuda --dtype f32 {} {offloaded}", layout(3, 1, true, true));
    let output = tempfile::TempDir::new().unwrap();
    let mut train = train_command(&case("llama"), &case("llama").join("train.jsonl"), output.path(), &flags);
    let exit = driver.run(&mut train).success();
    assert_eq!(exit.stderr.matches("pins no more host memory").count(), 1, "{}", exit.stderr);
    crate::reference::assert_follows("llama", &Trained::of(output, exit), &flags);
}

/// The activations of a stock model that is not fused are not planned for, so only the pool can stop it.
#[test]
fn the_memory_limit_holds() {
    let (model, data, output) = (memory::llama(8, 1024, 256), memory::rows(8, 2048), tempfile::TempDir::new().unwrap());
    let flags = "--device cuda --ranks 1 --from-scratch --max-steps 1 --memory-limit 3GiB";
    let mut config = read_json(model.path().join("config.json"));
    let mut with_experts = read_json(case("qwen3_moe").join("config.json"));
    with_experts.as_object_mut().unwrap().append(config.as_object_mut().unwrap());
    with_experts["model_type"] = "qwen3_moe".into();
    let (unfused, stock) = (case_with_config("qwen3_moe", &with_experts), format!("{flags} --implementation stock"));
    let exit = run(&mut train_command(unfused.path(), &data.path(), output.path(), &stock));
    assert!(exit.code == Some(1) && exit.stderr.contains("memory ran out"), "{}", exit.stderr);
    assert!(
        Trained::new(model.path(), &data.path(), &format!("{flags} --auto")).series("peak_bytes")[0]
            <= f64::from(3u32 << 30)
    );
}

#[test]
fn mistral_and_qwen() {
    for name in ["mistral", "qwen2", "qwen3"] {
        check_f32(name, layout(3, 1, true, true));
    }
}

#[test]
fn the_families_in_llamas_line() {
    for name in crate::reference::LLAMA_LINE {
        check_f32(name, layout(3, 1, true, true));
        check_f16(name, &layout(3, 1, false, false));
    }
}

#[test]
fn a_branch_of_ones_own_and_tensors_of_their_own_type() {
    crate::own_layers::check(candle_zero::ZeroConfig::stage3(), Group::from_env().unwrap()).unwrap();
}

#[test]
fn an_objective_over_whole_samples() {
    crate::objectives::check("llama", candle_zero::ZeroConfig::stage3(), Group::from_env().unwrap()).unwrap();
}

#[test]
fn stock_llama() {
    check_f32("llama", format!("--implementation stock {}", layout(3, 1, false, false)));
    check_f32("llama_tied", format!("--implementation stock {}", layout(3, 2, true, true)));
}

#[test]
fn generation() {
    for name in crate::generation::CASES {
        crate::generation::check(name, |generate| generate(Group::from_env()?));
    }
}

#[test]
fn dropout_masks_are_the_cpus() {
    let (case, flags) = (case("t5_gated"), "--dropout 0.3");
    let gradients = |device| first_gradients(&case, &case.join("train.jsonl"), &format!("{flags} {device}")).1;
    assert_gradients(&gradients("--device cuda --dtype f32 --ranks 1"), &gradients(""), flags);
}

#[test]
fn awkward_sizes_train_in_bf16_and_say_once_what_is_slow() {
    for name in MAIN_CASES {
        let flags = format!("{RECIPE} --device cuda --dtype bf16 {}", layout(3, 1, false, false));
        let trained = Trained::new(&case(name), &case(name).join("train.jsonl"), &flags);
        let expected = read_json(case(name).join("expected.json"));
        for (step, loss) in trained.series("loss").into_iter().enumerate() {
            assert_close(loss, expected["losses"][step].as_f64().unwrap(), 1e-2, name);
        }
        let notices: Vec<&str> = trained.exit.stderr.lines().filter(|line| line.contains("attention")).collect();
        assert!(notices.len() == 1 || (notices.is_empty() && name == "llama_tied"), "{name}: {}", trained.exit.stderr);
    }
}

/// With the default loss scale, which must skip no step.
fn check_f16(name: &str, flags: &str) {
    let flags = format!("{RECIPE} --device cuda --dtype f16 {flags}");
    let trained = Trained::new(&case(name), &case(name).join("train.jsonl"), &flags);
    let (expected, what) = (read_json(case(name).join("expected.json")), format!("{name} {flags}"));
    for (step, loss) in trained.series("loss").into_iter().enumerate() {
        assert_close(loss, expected["losses"][step].as_f64().unwrap(), 1e-2, &what);
    }
    assert_close(trained.series("grad_norm")[0], expected["grad_norms"][0].as_f64().unwrap(), 5e-2, &what);
    assert!(trained.series("loss_scale")[0] == 65536.0 && !trained.exit.stderr.contains("no update"), "{what}");
    assert!(trained.weights().values().all(|weight| weight.dtype() == DType::F16), "{what}");
}

#[test]
fn f16_stays_near_the_reference_at_stage_0() {
    for name in ["llama", "t5_gated"] {
        check_f16(name, &layout(0, 1, false, false));
    }
}

#[test]
fn f16_stays_near_the_reference_with_offload_and_accumulation() {
    let disk = offload::disk();
    for (name, ranks, place) in [("llama_tied", 2, "cpu"), ("t5", 1, "nvme")] {
        let offloaded = format!("{} --offload-activations {place}", offload::flags(place, place, &disk));
        check_f16(name, &format!("{} {offloaded}", layout(3, ranks, true, true)));
    }
}

#[test]
fn f16_stays_near_the_reference_in_tiles_and_stock_models() {
    let one_rank = layout(3, 1, false, false);
    check_f16("llama", &format!("{one_rank} --tile-tokens 7 --tile-rows 40"));
    check_f16("llama", &format!("{one_rank} --implementation stock"));
}

/// Sizes that take the tensor-core kernels, in their default and their portable form, and rows with a rule to learn.
fn tracks_f32(name: &str, changes: serde_json::Value) {
    let mut config = read_json(case(name).join("config.json"));
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    let model = case_with_config(name, &config);
    let row = |row: usize| {
        let ids: Vec<usize> = (0..30 + row * 37 % 290).map(|at| 4 + (row + at * (1 + row % 3)) % 120).collect();
        json!({ "input_ids": ids, "labels": ids })
    };
    let data = Data::new(&(0..480).map(row).collect::<Vec<_>>());
    let losses = |flags: &str, portable: &str| {
        let output = tempfile::TempDir::new().unwrap();
        let flags = format!("--device cuda --from-scratch --max-steps 40 --learning-rate 3e-4 {flags}");
        let mut command = train_command(model.path(), &data.path(), output.path(), &flags);
        let exit = run(command.env("CANDLE_ZERO_PORTABLE_KERNELS", portable)).success();
        assert!(!exit.stderr.contains("attention"), "{}", exit.stderr);
        read_lines(output.path().join("metrics.jsonl"))
            .iter()
            .map(|line| line["loss"].as_f64().unwrap())
            .collect::<Vec<_>>()
    };
    let exact = losses(&format!("--dtype f32 {}", layout(3, 1, false, false)), "0");
    assert!(exact[39] < 0.9 * exact[0], "{name} learns nothing: {exact:?}");
    for (dtype, layout, portable) in [
        ("bf16", layout(3, 1, false, false), "0"),
        ("bf16", layout(3, 1, true, true), "1"),
        ("bf16", layout(3, 2, false, false), "0"),
        ("bf16", layout(3, 1, false, true) + " --offload-optimizer cpu --offload-param cpu", "0"),
        ("bf16", layout(3, 1, true, false) + " --offload-optimizer cpu --offload-share 0.6", "0"),
        ("bf16", layout(3, 1, false, false) + " --tile-tokens 512", "0"),
        ("f16", layout(3, 1, false, false), "0"),
    ] {
        let narrow = losses(&format!("--dtype {dtype} {layout}"), portable);
        let worst = narrow.iter().zip(&exact).map(|(narrow, exact)| (narrow / exact - 1.0).abs()).fold(0.0, f64::max);
        println!("{name} {layout}: loss {:.3} to {:.3}, {dtype} within {worst:.5}", exact[0], exact[39]);
        assert!(worst < 1e-2, "{name} {dtype} {layout}: {narrow:?} against {exact:?}");
    }
}

#[test]
fn bf16_and_f16_llama_track_f32() {
    tracks_f32(
        "llama_tied",
        json!({ "hidden_size": 256, "intermediate_size": 512, "head_dim": 64, "num_attention_heads": 4 }),
    );
}

#[test]
fn bf16_and_f16_t5_track_f32() {
    tracks_f32("t5_gated", json!({ "d_model": 256, "d_ff": 512, "d_kv": 64, "dropout_rate": 0.1 }));
}

#[test]
fn bf16_and_f16_qwen3_5_with_experts_track_f32() {
    let mut text = read_json(case("qwen3_5_moe_text").join("config.json"))["text_config"].take();
    let sizes = json!({
        "hidden_size": 256, "head_dim": 256, "moe_intermediate_size": 128, "shared_expert_intermediate_size": 128,
        "linear_key_head_dim": 128, "linear_value_head_dim": 128, "vocab_size": 128,
    });
    text.as_object_mut().unwrap().extend(sizes.as_object().unwrap().clone());
    tracks_f32("qwen3_5_moe_text", json!({ "text_config": text }));
}

/// bf16 has steps of 2^-8 below 1, and stops counting ones at 256.
#[test]
fn small_updates_and_long_sums_survive_bf16() -> candle_core::Result<()> {
    let mut config = ZeroConfig::new(Stage::Weights);
    (config.dtype, config.max_grad_norm, config.optimizer.learning_rate) = (DType::BF16, None, 1e-5);
    let mut zero = Engine::new(config, Group::from_env()?)?;
    let one = |vb: candle_nn::VarBuilder| vb.get_with_hints(1, "weight", candle_nn::Init::Const(1.0));
    let unit = zero.load(&Weights::random(), |vb| Unit::new(vb.pp("unit"), one))?;
    let loss = || Ok::<Tensor, candle_core::Error>(unit.run(&[], |weight, _| Ok(vec![weight.clone()]))?.remove(0));

    for _ in 0..512 {
        zero.backward(&loss()?, 1)?;
    }
    let step = zero.step()?;
    assert_eq!((step.loss, step.grad_norm), (Some(1.0), Some(1.0)));
    for _ in 1..1000 {
        zero.backward_step(&loss()?, 1)?;
    }
    assert_close(zero.weights()?["unit.weight"].to_vec1::<f32>()?[0].into(), 0.99, 1e-4, "the master weight");
    assert_close(loss()?.to_dtype(DType::F32)?.to_vec1::<f32>()?[0].into(), 0.99, 3e-3, "the bf16 weight");
    Ok(())
}
