//! A fine-tune under a launcher, whose ranks can be watched and signalled one by one.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use tempfile::TempDir;

use crate::reference::{RECIPE, assert_follows};
use crate::support::*;

/// Notes the rank's process id, keeps its standard error apart, and adds the flags in `FLAGS_OF_<rank>`. It is run from
/// a file, because `torchrun` turns `$$` in an argument into `$`.
const WRAPPER: &str = r#"rank=${RANK:-$OMPI_COMM_WORLD_RANK}; echo $$ > "$0.$rank.pid"
exec "$@" $(printenv FLAGS_OF_$rank) 2> "$0.$rank.err""#;

/// Trains under `launcher`, to its end.
#[track_caller]
pub fn trained(mut launcher: Command, model: &Path, data: &Path, flags: &str) -> Trained {
    let folder = TempDir::new().unwrap();
    let train = train_command(model, data, folder.path(), flags);
    let exit = run(launcher.arg(train.get_program()).args(train.get_args()).stdin(Stdio::null()));
    Trained::of(folder, exit.success())
}

/// Checks the losses, norms and final weights of case `name` under `launcher`.
#[track_caller]
pub fn check(launcher: Command, name: &str, flags: &str) {
    let trained = trained(launcher, &case(name), &case(name).join("train.jsonl"), &format!("{RECIPE} {flags}"));
    assert_follows(name, &trained, flags);
    let Exit { stdout, stderr, .. } = &trained.exit;
    assert_eq!([stdout.matches("saved the model").count(), stderr.matches("training ").count()], [1, 1], "{stderr}");
}

#[track_caller]
pub fn until(what: &str, mut is_done: impl FnMut() -> bool) {
    let is_done_soon = |_| is_done() || (std::thread::sleep(Duration::from_millis(20)), false).1;
    assert!((0..6000).any(is_done_soon), "two minutes have passed before {what}");
}

/// Dropping it leaves no process.
pub struct Job {
    pub launcher: Child,
    pub output: TempDir,
    notes: TempDir,
    ranks: usize,
}

impl Job {
    /// Starts to train the `llama` case. `OUTPUT` in `flags` stands for the output folder.
    pub fn start(mut launcher: Command, ranks: usize, flags: &str) -> Self {
        let [output, notes] = [(); 2].map(|()| TempDir::new().unwrap());
        let train = super::llama(&output, &flags.replace("OUTPUT", output.path().to_str().unwrap()));
        let wrapper = notes.path().join("rank");
        fs::write(&wrapper, WRAPPER).unwrap();
        launcher.arg("sh").arg(wrapper).arg(train.get_program()).args(train.get_args());
        let launcher = launcher.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
        Self { launcher, output, notes, ranks }
    }

    /// Returns once the output folder has the folder `file`, or such a file that is not empty.
    #[track_caller]
    pub fn after(self, file: &str) -> Self {
        until(file, || {
            assert!(!self.errors(0).contains("error:"), "{}", self.errors(0));
            self.output.path().join(file).metadata().is_ok_and(|file| file.is_dir() || file.len() > 0)
        });
        self
    }

    fn note(&self, rank: usize, kind: &str) -> String {
        fs::read_to_string(self.notes.path().join(format!("rank.{rank}.{kind}"))).unwrap_or_default()
    }

    pub fn errors(&self, rank: usize) -> String {
        self.note(rank, "err")
    }

    /// A process that has ended has no command line, and one that took over its id has another.
    fn is_running(&self, rank: usize) -> bool {
        let file: PathBuf = ["/proc", self.note(rank, "pid").trim(), "cmdline"].iter().collect();
        fs::read_to_string(file).is_ok_and(|line| line.contains(self.output.path().to_str().unwrap()))
    }

    #[cfg(feature = "mpi")]
    pub fn threads(&self, rank: usize) -> usize {
        ["/proc", self.note(rank, "pid").trim(), "task"].iter().collect::<PathBuf>().read_dir().unwrap().count()
    }

    pub fn signal(&self, rank: usize, signal: &str) {
        Command::new("sh").args(["-c", &format!("kill -{signal} {}", self.note(rank, "pid"))]).status().unwrap();
    }

    #[track_caller]
    pub fn assert_ranks_end(&self) {
        until("all ranks have ended", || !(0..self.ranks).any(|rank| self.is_running(rank)));
    }

    /// The launcher fails, and leaves no rank behind.
    #[track_caller]
    pub fn assert_fails(&mut self) {
        until("the launcher has ended", || self.launcher.try_wait().unwrap().is_some());
        assert!(!self.launcher.wait().unwrap().success());
        self.assert_ranks_end();
    }

    #[track_caller]
    pub fn assert_says(&self, rank: usize, words: &[&str]) {
        let errors = self.errors(rank);
        let error = errors.split_once("error: ").map_or("", |(_, error)| error);
        assert!(words.iter().all(|word| error.contains(word)), "rank {rank}: {errors}");
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        (0..self.ranks).filter(|&rank| self.is_running(rank)).for_each(|rank| self.signal(rank, "KILL"));
        _ = self.launcher.kill();
        _ = self.launcher.wait();
    }
}
