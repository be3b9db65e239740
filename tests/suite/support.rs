//! Running the command, and comparing what it writes.

use std::collections::HashMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use candle_core::{DType, Device, Tensor};
use serde_json::Value;
use tempfile::TempDir;

pub type Tensors = HashMap<String, Tensor>;

/// Only a hang takes this long.
const TIMEOUT: Duration = Duration::from_secs(900);

/// A folder of `tests/reference/cases`. Tests run in the repository's root.
pub fn case(name: &str) -> PathBuf {
    Path::new("tests/reference/cases").join(name)
}

/// What a case's run needs beside the recipe.
pub fn flags_of(name: &str) -> String {
    read_json(case(name).join("expected.json"))["flags"].as_str().unwrap_or_default().to_owned()
}

pub fn read_json(path: impl AsRef<Path>) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

pub fn read_lines(path: impl AsRef<Path>) -> Vec<Value> {
    fs::read_to_string(path).unwrap().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

pub fn read_tensors(path: impl AsRef<Path>) -> Tensors {
    candle_core::safetensors::load(path, &Device::Cpu).unwrap()
}

pub fn norm(tensor: &Tensor) -> f64 {
    tensor.to_dtype(DType::F64).unwrap().sqr().unwrap().sum_all().unwrap().to_scalar::<f64>().unwrap().sqrt()
}

pub fn distance(a: &Tensor, b: &Tensor) -> f64 {
    norm(&(a.to_dtype(DType::F64).unwrap() - b.to_dtype(DType::F64).unwrap()).unwrap())
}

#[track_caller]
pub fn assert_close(actual: f64, expected: f64, tolerance: f64, what: &str) {
    assert!((actual - expected).abs() <= tolerance * expected.abs(), "{what}: {actual}, expected {expected}");
}

#[track_caller]
pub fn assert_same_names(actual: &Tensors, expected: &Tensors, what: &str) {
    let names = |tensors: &Tensors| tensors.iter().map(|(name, t)| (name.clone(), t.dims().to_vec())).collect();
    let (actual, expected): (std::collections::BTreeMap<_, _>, _) = (names(actual), names(expected));
    assert_eq!(actual, expected, "{what}");
}

/// Bit for bit, but for the sign of zero.
#[track_caller]
pub fn assert_identical(actual: &Tensors, expected: &Tensors, what: &str) {
    assert_same_names(actual, expected, what);
    for (name, expected) in expected {
        assert_eq!(
            (actual[name].dtype(), distance(&actual[name], expected)),
            (expected.dtype(), 0.0),
            "{what}: {name}"
        );
    }
}

/// In order.
pub fn names_in(folder: &Path) -> Vec<String> {
    let mut names: Vec<_> =
        fs::read_dir(folder).unwrap().map(|file| file.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

/// The reference's tolerance for gradients.
#[track_caller]
pub fn assert_gradients(actual: &Tensors, expected: &Tensors, what: &str) {
    assert_same_names(actual, expected, what);
    for (name, expected) in expected {
        let error = distance(&actual[name], expected);
        assert!(error <= 1e-4 * norm(expected) || error < 3e-7, "{what}: the gradient of {name} is off by {error}");
    }
}

/// The reference's tolerance for final weights, which is relative to how far they moved from `start`.
#[track_caller]
pub fn assert_weights(actual: &Tensors, expected: &Tensors, start: &Tensors, what: &str) {
    assert_same_names(actual, expected, what);
    for (name, expected) in expected {
        let (error, moved) = (distance(&actual[name], expected), distance(expected, &start[name]));
        assert!(error <= 3e-3 * moved, "{what}: {name} is off by {error} after moving {moved}");
    }
}

/// Runs `work` and fails if it hangs.
pub fn in_time<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    let (sender, receiver) = mpsc::channel();
    std::thread::spawn(move || sender.send(work()));
    receiver.recv_timeout(TIMEOUT).expect("the ranks hung or panicked")
}

pub struct Exit {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Exit {
    #[track_caller]
    pub fn success(self) -> Self {
        assert_eq!(self.code, Some(0), "{}", self.stderr);
        self
    }

    /// The last line of standard output.
    pub fn json(&self) -> Value {
        serde_json::from_str(self.stdout.lines().last().unwrap()).unwrap()
    }
}

/// `CANDLE_ZERO_BIN` names the binary where the tests run away from the build.
pub fn command() -> Command {
    Command::new(std::env::var_os("CANDLE_ZERO_BIN").unwrap_or(env!("CARGO_BIN_EXE_candle-zero").into()))
}

pub fn run(command: &mut Command) -> Exit {
    let folder = TempDir::new().unwrap();
    let [stdout, stderr] = ["stdout", "stderr"].map(|name| folder.path().join(name));
    let mut child =
        command.stdout(File::create(&stdout).unwrap()).stderr(File::create(&stderr).unwrap()).spawn().unwrap();
    let started = Instant::now();
    while child.try_wait().unwrap().is_none() && started.elapsed() < TIMEOUT {
        std::thread::sleep(Duration::from_millis(2));
    }
    _ = child.kill();
    let code = child.wait().unwrap().code();
    Exit { code, stdout: fs::read_to_string(stdout).unwrap(), stderr: fs::read_to_string(stderr).unwrap() }
}

/// `train` on the CPU, unless `flags` say otherwise: a later flag wins.
pub fn train_command(model: &Path, data: &Path, output: &Path, flags: &str) -> Command {
    let mut command = command();
    command
        .args(["train", "--device", "cpu", "--model"])
        .arg(model)
        .arg("--data")
        .arg(data)
        .arg("--output-dir")
        .arg(output);
    command.args(flags.split_whitespace());
    command
}

/// A finished fine-tune.
pub struct Trained {
    pub folder: TempDir,
    pub exit: Exit,
    pub metrics: Vec<Value>,
}

impl Trained {
    #[track_caller]
    pub fn new(model: &Path, data: &Path, flags: &str) -> Self {
        let folder = TempDir::new().unwrap();
        let exit = run(&mut train_command(model, data, folder.path(), flags));
        assert_eq!(exit.code, Some(0), "{flags}: {}", exit.stderr);
        Self::of(folder, exit)
    }

    pub fn of(folder: TempDir, exit: Exit) -> Self {
        Self { metrics: read_lines(folder.path().join("metrics.jsonl")), folder, exit }
    }

    /// The model's, or after LoRA the adapter's.
    pub fn weights(&self) -> Tensors {
        let adapter = self.folder.path().join("adapter_model.safetensors");
        read_tensors(if adapter.exists() { adapter } else { self.folder.path().join("model.safetensors") })
    }

    /// One field of every step.
    pub fn series(&self, field: &str) -> Vec<f64> {
        self.metrics.iter().map(|line| line[field].as_f64().unwrap_or(f64::NAN)).collect()
    }

    /// The reference's tolerances for losses and gradient norms.
    #[track_caller]
    pub fn assert_series(&self, losses: &[f64], grad_norms: &[f64], what: &str) {
        for (field, expected, tolerance) in [("loss", losses, 1e-5), ("grad_norm", grad_norms, 5e-5)] {
            let actual = self.series(field);
            assert_eq!(actual.len(), expected.len(), "{what}: steps");
            for (step, (actual, expected)) in actual.into_iter().zip(expected).enumerate() {
                assert_close(actual, *expected, tolerance, &format!("{what}: {field} of step {}", step + 1));
            }
        }
    }
}

/// The loss and the unclipped gradients of the first step, through the same code as any other step.
///
/// With no momentum and an epsilon that dwarfs every gradient, AdamW's update is the gradient times rate / epsilon.
/// That factor is large, so that the weights' own rounding is lost in the difference.
#[track_caller]
pub fn first_gradients(model: &Path, data: &Path, flags: &str) -> (f64, Tensors) {
    first_gradients_from(&read_tensors(model.join("model.safetensors")), model, data, flags)
}

/// The same for a model whose weights, `start`, are stored in another form.
#[track_caller]
pub fn first_gradients_from(start: &Tensors, model: &Path, data: &Path, flags: &str) -> (f64, Tensors) {
    const FACTOR: f64 = 1e6;
    let plain_descent = "--adam-beta1 0 --adam-beta2 0 --adam-epsilon 1e9 --learning-rate 1e15 --weight-decay 0";
    let flags = format!("{flags} {plain_descent} --max-steps 1 --max-grad-norm 0 --no-shuffle --save-dtype f32");
    let trained = Trained::new(model, data, &flags);
    let gradient = |(name, after): (String, Tensor)| {
        let moved = (&start[&name] - after).unwrap();
        (name, (moved / FACTOR).unwrap())
    };
    (trained.series("loss")[0], trained.weights().into_iter().map(gradient).collect())
}

/// A copy of a reference case in which `config.json` is `config`.
pub fn case_with_config(name: &str, config: &Value) -> TempDir {
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    fs::write(folder.path().join("model.safetensors"), fs::read(case(name).join("model.safetensors")).unwrap())
        .unwrap();
    folder
}

/// Replaces the `model.safetensors` of `folder` by two parts and their index.
pub fn save_in_parts(weights: Tensors, folder: &Path) {
    fs::remove_file(folder.join("model.safetensors")).unwrap();
    let mut weight_map = serde_json::Map::new();
    let (first, second): (Tensors, Tensors) = weights.into_iter().partition(|(name, _)| name.contains("mlp"));
    for (file, part) in [("part-1.safetensors", first), ("part-2.safetensors", second)] {
        weight_map.extend(part.keys().map(|name| (name.clone(), file.into())));
        candle_core::safetensors::save(&part, folder.join(file)).unwrap();
    }
    let index = serde_json::json!({ "weight_map": weight_map });
    fs::write(folder.join("model.safetensors.index.json"), index.to_string()).unwrap();
}
