//! What the command assumes of its machine: the driver, launchers, NCCL's memory and the links between ranks.

use serde_json::Value;

use crate::bad_input::assert_refusal;
use crate::memory;
use crate::support::*;

fn plan(flags: &str) -> Exit {
    let model = memory::llama(16, 2048, 32_000);
    let mut plan = command();
    plan.args(["plan", "--json", "--device", "cuda", "--max-length", "4096", "--model"]).arg(model.path());
    // So that the plan is the same on a machine that has GPUs.
    run(plan.args(flags.split_whitespace()).env("CUDA_VISIBLE_DEVICES", ""))
}

fn planned(flags: &str, field: &str) -> Value {
    plan(flags).success().json()[field].clone()
}

#[test]
fn a_plan_counts_nccls_memory() {
    let gigabytes = |flags| planned(flags, "nccl_bytes").as_f64().unwrap() / 1e9;
    assert_eq!(["--ranks 1", "--ranks 8 --device cpu"].map(gigabytes), [0.0; 2]);
    assert_eq!(["--ranks 8", "--ranks 64 --shard-group-size 8"].map(gigabytes), [0.7, 2.1]);
    assert_close(gigabytes("--ranks 8 --partition-activations"), 0.7 + 3.3, 0.01, "an all-to-all among eight");
}

#[test]
fn a_plan_counts_the_ranks_of_one_host() {
    let host_bytes = |flags| planned(&format!("--offload-optimizer cpu {flags}"), "host_bytes").as_u64().unwrap();
    assert_eq!(host_bytes("--ranks 16"), 4 * host_bytes("--ranks 16 --ranks-per-host 4"));
    assert_refusal(&plan("--ranks 2 --ranks-per-host 4"), &["--ranks-per-host", "--ranks"]);
}

#[test]
fn auto_sends_less_over_slow_links() {
    // Stage 3 leaves room for the activations, but gathers the weights for each micro-batch.
    let auto = "--auto --ranks 16 --per-device-train-batch-size 8 --memory-limit 10GiB --host-memory-limit 1TiB";
    let chosen = |links: &str| planned(&format!("{auto} {links}"), "flags");
    let (fast, slow) = (chosen("--link-gbps 350"), chosen("--link-gbps 2"));
    assert!(fast.to_string().contains("--stage 3") && !slow.to_string().contains("--stage 3"), "{fast} and {slow}");
    let in_hosts = slow.as_str().unwrap().replace("--tile-tokens", "--shard-group-size 8 --tile-tokens");
    // Shards that are twice as large leave room for the activations of one layer alone, which gains too little.
    let in_hosts = in_hosts.replace(" --recompute-layers 14", "");
    assert_eq!(chosen("--link-gbps 350 --ranks-per-host 8 --host-link-gbps 0.25"), in_hosts);
    assert_eq!(chosen("--link-gbps 350 --ranks-per-host 8 --host-link-gbps 350"), fast);
}

#[test]
fn link_rates_that_cannot_act_are_named() {
    for (flags, notice) in [
        ("--ranks 1 --link-gbps 25", "--link-gbps has no effect"),
        ("--auto --ranks 1 --host-link-gbps 25", "--host-link-gbps has no effect"),
        ("--auto --ranks 2 --host-link-gbps 25", "all ranks are on one host"),
    ] {
        let exit = plan(&format!("--memory-limit 80GiB {flags}")).success();
        assert!(exit.stderr.contains(notice), "{}", exit.stderr);
    }
    for rate in ["0", "nan", "inf", "25Gb"] {
        assert_refusal(&plan(&format!("--link-gbps {rate}")), &["--link-gbps", "gigabytes a second"]);
    }
}

/// CI cannot afford the builds that would show these: it only type-checks for aarch64, and has no GPU.
#[test]
fn the_build_suits_aarch64_and_every_gpu_from_ampere_on() {
    let read = |file| toml::from_str::<Value>(&std::fs::read_to_string(file).unwrap()).unwrap();
    assert_eq!(read("Cargo.toml")["profile"]["dev"]["package"]["gemm-f16"]["opt-level"], 3);
    assert_eq!(read(".cargo/config.toml")["env"]["CUDA_COMPUTE_CAP"], "80");
}

#[cfg(all(feature = "cuda", target_os = "linux"))]
mod on_gpu {
    use std::process::Command;

    use candle_core::{DType, Device, Tensor};
    use candle_zero::{Engine, Group, ZeroConfig};
    use candle_zero_kernels::{cuda, empty};
    use tempfile::TempDir;

    use super::*;
    use crate::gpu::Preloaded;
    use crate::reference::{RECIPE, assert_follows, layout};

    /// `train` with no choice of device.
    fn train(output: &TempDir, flags: &str) -> Command {
        let mut train = command();
        train.args(["train", "--model"]).arg(case("llama")).arg("--data").arg(case("llama").join("train.jsonl"));
        train.arg("--output-dir").arg(output.path()).args(flags.split_whitespace());
        train
    }

    #[test]
    fn a_driver_that_cannot_start_ends_the_run() {
        let output = TempDir::new().unwrap();
        for (code, name) in [(802, "SYSTEM_NOT_READY"), (803, "SYSTEM_DRIVER_MISMATCH"), (999, "UNKNOWN")] {
            let driver = Preloaded::new(&format!("int cuInit(void) {{ return {code}; }}"));
            assert_refusal(&driver.run(&mut train(&output, "--max-steps 1")), &[name, "--device cpu"]);
            assert!(driver.run(command().arg("doctor")).success().stdout.contains(name));
            driver.run(&mut train(&output, "--device cpu --dry-run")).success();
        }
        assert!(names_in(output.path()).is_empty());
    }

    #[test]
    fn only_the_lack_of_a_gpu_means_the_cpu() {
        let output = TempDir::new().unwrap();
        let seeing = |gpus| run(train(&output, "--dry-run --json").env("CUDA_VISIBLE_DEVICES", gpus));
        let exit = seeing("").success();
        assert!(exit.json()["device"] == "cpu" && exit.stderr.contains("no GPU is visible"), "{}", exit.stderr);
        assert_refusal(&seeing("99"), &["CUDA_VISIBLE_DEVICES=99"]);
    }

    #[test]
    fn ranks_without_local_variables_find_that_they_share_a_gpu() {
        let output = TempDir::new().unwrap();
        let port = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port().to_string();
        let flags = format!("{RECIPE} --dtype f32 --ddp-timeout 120 {}", layout(3, 2, true, false));
        let rank = |rank| {
            let meeting = [("RANK", rank), ("WORLD_SIZE", "2"), ("MASTER_ADDR", "127.0.0.1"), ("MASTER_PORT", &port)];
            run(train(&output, &flags).envs(meeting).env("CUDA_VISIBLE_DEVICES", "0")).success()
        };
        let exit = std::thread::scope(|scope| {
            scope.spawn(|| rank("1"));
            rank("0")
        });
        assert_eq!(exit.stderr.matches("2 ranks share a GPU").count(), 1, "{}", exit.stderr);
        assert_follows("llama", &Trained::of(output, exit), &flags);
    }

    #[test]
    fn nccl_says_what_went_wrong() {
        let output = TempDir::new().unwrap();
        let exit = run(train(&output, "--ranks 2 --max-steps 1").env("NCCL_NET", "NoSuchNetwork"));
        let is_told =
            ["invalid usage. Its last error: ", "NCCL_DEBUG=WARN"].iter().all(|words| exit.stderr.contains(words));
        assert!(exit.code == Some(1) && is_told, "{}", exit.stderr);
    }

    #[test]
    fn a_gpu_that_others_have_filled_is_refused_before_the_model_is_loaded() {
        let (model, data, output) = (memory::llama(8, 1024, 256), memory::rows(8, 64), TempDir::new().unwrap());
        let driver = Preloaded::new("int cuMemGetInfo_v2(long *free, long *all) { *free = *all = 1 << 30; return 0; }");
        let flags = "--device cuda --ranks 1 --from-scratch --max-steps 1";
        let exit = driver.run(&mut train_command(model.path(), &data.path(), output.path(), flags));
        let is_told = ["only 1.00 GiB are free", "would fit with"].iter().all(|words| exit.stderr.contains(words));
        assert!(exit.code == Some(1) && is_told && names_in(output.path()).is_empty(), "{}", exit.stderr);
    }

    /// With the 11,528 terms of which cuBLAS sums 11,520 on an H100.
    #[test]
    fn a_gpu_that_candle_opened_sums_all_terms_once_it_is_a_rank() -> candle_core::Result<()> {
        let group = Group::single(&Device::new_cuda(0)?);
        let ones = |shape: (usize, usize)| Tensor::ones(shape, DType::BF16, group.device());
        let product = ones((1, 11_528))?.matmul(&ones((8, 8))?.pad_with_zeros(0, 11_520, 0)?)?;
        assert_eq!(product.to_dtype(DType::F32)?.to_vec2::<f32>()?, [[8.0; 8]]);
        Ok(())
    }

    #[test]
    fn a_second_engine_keeps_the_pool_of_the_first() -> candle_core::Result<()> {
        let (group, bytes) = (Group::from_env()?, 256 << 20);
        let _first = Engine::new(ZeroConfig::stage3(), group.clone())?;
        empty(bytes, DType::U8, group.device())?;
        let mut limited = ZeroConfig::inference();
        limited.memory_limit = Some(bytes as u64 / 4);
        let _second = Engine::new(limited, group.clone())?;
        assert!(cuda::peak_bytes(group.device())? >= bytes as u64);
        empty(bytes, DType::U8, group.device()).map(drop)
    }
}
