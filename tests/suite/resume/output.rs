//! An output folder that outlives its commands, and what is done to it.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use tempfile::TempDir;

use crate::support::*;

/// An output folder that several commands write in turn.
pub struct Output {
    pub folder: TempDir,
    pub model: PathBuf,
    pub data: PathBuf,
    pub flags: String,
}

impl Output {
    pub fn new(name: &str, flags: &str) -> Self {
        let (folder, model) = (TempDir::new().unwrap(), case(name));
        Self { folder, data: model.join("train.jsonl"), model, flags: flags.to_owned() }
    }

    pub fn join(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn command(&self, flags: &str) -> Command {
        train_command(&self.model, &self.data, self.folder.path(), &format!("{} {flags}", self.flags))
    }

    pub fn train(&self, flags: &str) -> Exit {
        run(&mut self.command(flags))
    }

    pub fn start(&self, flags: &str) -> Running {
        Running(self.command(flags).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap())
    }

    pub fn steps(&self) -> usize {
        fs::read_to_string(self.join("metrics.jsonl")).unwrap_or_default().lines().count()
    }

    pub fn checkpoints(&self) -> Vec<String> {
        names_in(self.folder.path()).into_iter().filter(|name| name.contains("checkpoint")).collect()
    }

    pub fn copy(&self) -> Self {
        let copy = Self {
            folder: TempDir::new().unwrap(),
            model: self.model.clone(),
            data: self.data.clone(),
            flags: self.flags.clone(),
        };
        run(Command::new("cp").arg("-R").arg(self.join(".")).arg(copy.folder.path())).success();
        copy
    }

    #[track_caller]
    pub fn finish(self, flags: &str) -> Trained {
        let exit = self.train(flags).success();
        assert!(names_in(self.folder.path()).iter().all(|name| !name.contains("unfinished")));
        Trained { metrics: read_lines(self.join("metrics.jsonl")), folder: self.folder, exit }
    }
}

/// Is killed when it is dropped.
pub struct Running(pub Child);

impl Running {
    /// Or until it has ended.
    pub fn wait_until(&mut self, has_come: impl Fn() -> bool) {
        let started = Instant::now();
        while !has_come() && self.0.try_wait().unwrap().is_none() {
            assert!(started.elapsed() < Duration::from_secs(900), "the run hangs");
            std::thread::sleep(Duration::from_micros(300));
        }
    }

    #[cfg(unix)]
    pub fn signal(&self, name: &str) {
        run(Command::new("sh").arg("-c").arg(format!("kill -{name} {}", self.0.id()))).success();
    }

    #[cfg(unix)]
    pub fn code(mut self) -> Option<i32> {
        self.wait_until(|| false);
        self.0.wait().unwrap().code()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

#[track_caller]
pub fn assert_same_run(actual: &Trained, expected: &Trained, what: &str) {
    let results = |run: &Trained| -> Vec<_> {
        let fields = ["step", "loss", "grad_norm", "learning_rate", "loss_scale", "eval_loss"];
        run.metrics.iter().map(|line| fields.map(|field| line[field].clone())).collect()
    };
    assert_eq!(results(actual), results(expected), "{what}");
    assert_identical(&actual.weights(), &expected.weights(), what);
}

#[track_caller]
pub fn assert_follows_reference(trained: &Trained, what: &str) {
    let (case, expected) = (case("llama"), read_json(case("llama").join("expected.json")));
    let series = |key: &str| serde_json::from_value::<Vec<f64>>(expected[key].clone()).unwrap();
    trained.assert_series(&series("losses"), &series("grad_norms"), what);
    assert_eq!(trained.series("step"), [1., 2., 3., 4., 5., 6., 7., 8.], "{what}");
    let [start, end] = ["model.safetensors", "final.safetensors"].map(|name| read_tensors(case.join(name)));
    assert_weights(&trained.weights(), &end, &start, what);
}

/// Leaves what a run that was killed after `checkpoint-STEP` would have, and a metrics file that goes on too long.
pub fn cut_back(output: &Output, step: usize) {
    for name in names_in(output.folder.path()).iter().filter(|name| *name != "metrics.jsonl") {
        match name.strip_prefix("checkpoint-") {
            Some(number) if number.parse::<usize>().unwrap() <= step => {}
            _ => fs::remove_file(output.join(name)).or_else(|_| fs::remove_dir_all(output.join(name))).unwrap(),
        }
    }
    let metrics = fs::read(output.join("metrics.jsonl")).unwrap();
    fs::write(output.join("metrics.jsonl"), &metrics[..metrics.len() - 9]).unwrap();
}

pub fn edit(path: &Path, change: impl FnOnce(&mut Vec<u8>)) {
    let mut bytes = fs::read(path).unwrap();
    change(&mut bytes);
    fs::write(path, bytes).unwrap();
}

pub fn replace(path: &Path, old: &str, new: &str) {
    let text = fs::read_to_string(path).unwrap();
    assert!(text.contains(old));
    fs::write(path, text.replace(old, new)).unwrap();
}

pub fn export(checkpoint: &Path, flags: &[&str]) -> (Exit, TempDir) {
    let folder = TempDir::new().unwrap();
    (run(command().arg("export").arg(checkpoint).arg("--output-dir").arg(folder.path()).args(flags)), folder)
}

/// A limit on the size of files fails a write as a full disk does, and needs no privilege.
#[cfg(unix)]
pub fn with_files_up_to(kibibytes: usize, command: &Command) -> Command {
    let mut limited = Command::new("sh");
    limited.args(["-c", &format!("ulimit -f {}; exec \"$@\"", 2 * kibibytes), "sh"]);
    limited.arg(command.get_program()).args(command.get_args());
    limited
}
