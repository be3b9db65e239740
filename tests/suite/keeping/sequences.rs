//! Random sequences of commands and kills, in a folder to which the user keeps adding files and links.

use std::os::unix::fs::symlink;
use std::time::Duration;

use candle_zero_kernels::mix;

use super::*;

const SEEDS: u64 = 12;
const ROUNDS: u64 = 14;
/// What a run writes, or once wrote, or might take for its own.
const NAMES: [&str; 14] = [
    "notes.txt",
    "report.html",
    "metrics.jsonl",
    "tokenizer.model",
    "model.safetensors.unfinished",
    ".report.partial",
    "checkpoint-1/notes.txt",
    "checkpoint-2/optimizer.pt",
    "checkpoint-3/optimizer.pt",
    "checkpoint-500/optimizer.pt",
    ".checkpoint-2.unfinished/notes.txt",
    ".checkpoint-1.removed/notes.txt",
    "earlier-model/config.json",
    "runs/notes.txt",
];

struct Sequence {
    key: u64,
    /// Has `model`, `rows.jsonl` and `own`, in which nothing may ever change, and `out`.
    root: TempDir,
    /// The contents that must be somewhere.
    kept: Vec<Vec<u8>>,
    /// The weights that a run has left as the folder's model, and their step.
    replaceable: Option<(Vec<u8>, u64)>,
    log: Vec<String>,
}

impl Sequence {
    fn below(&mut self, bound: u64) -> u64 {
        self.key = mix(self.key, 1);
        self.key % bound
    }

    fn out(&self) -> PathBuf {
        self.root.path().join("out")
    }

    fn newest_checkpoint(&self) -> Option<u64> {
        let names =
            names_in(&self.out()).into_iter().filter(|name| self.out().join(name).join("manifest.json").exists());
        names.filter_map(|name| name.strip_prefix("checkpoint-")?.parse().ok()).max()
    }

    /// Adds a file, a link to one outside or to an input, or a backup that is made of hard links.
    fn act_as_the_user(&mut self) {
        let (kind, name) = (self.below(4), NAMES[self.below(NAMES.len() as u64) as usize]);
        let (path, text) = (self.out().join(name), format!("the user's {}\n", self.key));
        let own = self.root.path().join(format!("own/{}", self.key));
        self.log.push(format!("user's {kind} at {name}"));
        if kind == 0 || path.symlink_metadata().is_ok() {
            for name in [WEIGHTS, "config.json", "metrics.jsonl", "report.html"] {
                _ = fs::hard_link(self.out().join(name), own.with_extension(name));
            }
            return;
        }
        write(&own, &text);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        let target = if self.below(2) == 0 { own } else { self.root.path().join("model").join(WEIGHTS) };
        match kind {
            1 => {
                let text = text + "in the folder";
                fs::write(path, &text).unwrap();
                self.kept.push(text.into());
            }
            2 => symlink(target, path).unwrap(),
            _ => fs::hard_link(target, path).unwrap(),
        }
    }

    /// Runs a command, and returns its exit code, or `None` if it was killed.
    fn command(&mut self) -> Option<i32> {
        let (root, out, newest) = (self.root.path().to_owned(), self.out(), self.newest_checkpoint());
        let steps = newest.unwrap_or(0) + self.below(4) + u64::from(newest.is_none());
        let exports = newest.filter(|_| self.below(5) == 0);
        let mut command = match exports {
            Some(step) => export_to(&out.join(format!("checkpoint-{step}")), &out),
            None => {
                let saving = ["", "--save-steps 1", "--save-steps 2", "--save-steps 1 --save-total-limit 1"];
                let (saving, rate) = (saving[self.below(4).max(newest.map_or(1, |_| 0)) as usize], self.below(999));
                let resume = if self.below(8) == 0 { "" } else { "--resume" };
                let flags = format!("{STEADY} --max-steps {steps} --learning-rate 1.{rate}e-3 {saving} {resume}");
                train_command(&root.join("model"), &root.join("rows.jsonl"), &out, &flags)
            }
        };
        self.log.push(format!("{command:?}"));
        let before = fs::read(out.join(WEIGHTS)).ok();
        // To go on from a model's step, or from a later one of its run, is to ask for its replacement.
        if exports.is_none() && command.get_args().any(|word| word == "--resume") {
            match self.replaceable.take() {
                Some((weights, step)) if Some(step) <= newest => self.kept.retain(|kept| *kept != weights),
                // A refused command changes nothing, which is checked below.
                other => self.replaceable = other,
            }
        }
        let (files, kills) = (files_in(&out), self.below(3) == 0);
        let code = if kills {
            let null = std::process::Stdio::null;
            let mut running = Running(command.stdout(null()).stderr(null()).spawn().unwrap());
            let moment = [".candle-zero/scratch", ".candle-zero/scratch/model", ".candle-zero/arriving"];
            let moment = out.join(moment[self.below(3) as usize]);
            running.wait_until(|| moment.exists());
            std::thread::sleep(Duration::from_micros(self.below(2) * self.below(20_000)));
            self.log.push(format!("killed at {}", moment.display()));
            None
        } else {
            let exit = run(&mut command);
            assert!(matches!(exit.code, Some(0 | 2)), "{:#?}\n{}", self.log, exit.stderr);
            assert!(exit.code == Some(0) || files_in(&out) == files, "{:#?}", self.log);
            self.log.push(exit.stderr);
            exit.code
        };
        if let Some(weights) = fs::read(out.join(WEIGHTS)).ok().filter(|weights| Some(weights) != before.as_ref()) {
            assert!(read_json(out.join("config.json")).is_object() && !read_tensors(out.join(WEIGHTS)).is_empty());
            self.replaceable = exports.is_none().then(|| (weights.clone(), steps));
            self.kept.push(weights);
        }
        code
    }
}

#[test]
fn no_sequence_changes_a_byte_of_the_users_or_loses_a_finished_model() {
    let mut codes = BTreeMap::<_, usize>::new();
    for key in 0..SEEDS {
        let root = TempDir::new().unwrap();
        let path = root.path().to_owned();
        copy_into(own_copy("llama").path(), &path.join("model"));
        fs::copy(case("llama").join("train.jsonl"), path.join("rows.jsonl")).unwrap();
        ["own", "out"].into_iter().for_each(|folder| fs::create_dir(path.join(folder)).unwrap());
        let mut sequence = Sequence { key, root, kept: Vec::new(), replaceable: None, log: Vec::new() };
        for round in 0..ROUNDS {
            if round > 0 && sequence.below(2) == 0 {
                sequence.act_as_the_user();
            }
            // The user also takes the model away, so that there is room for an export.
            if sequence.below(6) == 0 {
                for name in [WEIGHTS, "config.json"] {
                    _ = fs::rename(path.join("out").join(name), path.join(format!("taken-{round}-{name}")));
                }
            }
            let mut outside = files_in(&path);
            outside.retain(|name, _| !name.starts_with("out"));
            *codes.entry(sequence.command()).or_default() += 1;
            let (now, log) = (files_in(&path), &sequence.log);
            assert!(outside.iter().all(|(name, bytes)| now.get(name) == Some(bytes)), "seed {key}: {log:#?}");
            // The backups would hide a loss.
            let found = |kept: &Vec<u8>| now.iter().any(|(name, bytes)| bytes == kept && !name.starts_with("own"));
            assert!(sequence.kept.iter().all(found), "seed {key}: {log:#?}");
        }
    }
    assert!([None, Some(0), Some(2)].iter().all(|code| codes[code] >= 20), "{codes:?}");
}
