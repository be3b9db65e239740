//! DeepSpeed's configuration files. `keys.rs` has the table of what each key becomes.

mod file;
mod keys;
mod layout;
mod optimizer;
mod parse;
mod precision;
mod scheduler;

use std::path::Path;

use candle_core::{Error, Result};
use serde_json::{Map, Value};

use crate::TrainConfig;
use file::{File, Outcome};

/// What a DeepSpeed file did to a [`TrainConfig`].
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct DeepSpeedReport {
    /// Every key of the file, with a text that gives what became of it, and its value unless that could be a secret.
    pub keys: Map<String, Value>,
    /// The optimizer, schedule and other settings that came of it, under the names of their flags.
    pub settings: Map<String, Value>,
}

impl TrainConfig {
    /// Applies a DeepSpeed configuration file. Set `ranks` and `on_gpu` first; a key that is `"auto"` leaves its setting
    /// as it is. Each key is applied, gets a notice that says why it is not, or is an error that changes nothing.
    ///
    /// `flags` go before the file, and may be empty. They are values that this config holds already, under the names of
    /// the command's flags, such as `learning_rate`. Where the file picks the optimizer, its `"auto"` betas and epsilon
    /// are `adam_beta1`, `adam_beta2` and `adam_epsilon` of `flags`, or else transformers' defaults.
    pub fn apply_deepspeed(&mut self, path: impl AsRef<Path>, flags: &Map<String, Value>) -> Result<DeepSpeedReport> {
        let (path, mut config) = (path.as_ref(), self.clone());
        let applied = parse::keys(path).and_then(|keys| {
            let mut file = File::new(&keys, flags)?;
            layout::apply(&mut file, &mut config)?;
            precision::apply(&mut file, &mut config)?;
            optimizer::apply(&mut file, &mut config)?;
            scheduler::apply(&mut file, &mut config)?;
            Ok(file)
        });
        let file = applied.map_err(|fault| Error::msg(format!("{}: {fault}", path.display())))?;
        *self = config;
        Ok(report(file, path))
    }
}

/// Also gives one notice for all keys with the same outcome, unless that is the expected one.
fn report(file: File, path: &Path) -> DeepSpeedReport {
    let (mut keys, mut notices) = (Map::new(), Vec::<(Outcome, Vec<String>)>::new());
    for entry in &file.entries {
        let (name, value) = entry.shown();
        let outcome = entry.outcome.unwrap_or(Outcome::NoEffect("the rest of its block makes no use of it"));
        keys.insert(name.clone(), format!("{value}: {outcome}").into());
        match notices.iter_mut().find(|(other, _)| *other == outcome) {
            Some((_, names)) => names.push(name),
            None => notices.push((outcome, vec![name])),
        }
    }
    let name = path.file_name().unwrap_or_default().display();
    for (outcome, keys) in
        notices.iter().filter(|(outcome, _)| !matches!(outcome, Outcome::Applied("") | Outcome::Auto))
    {
        tracing::warn!("{name}: {}: {outcome}", keys.join(", "));
    }
    DeepSpeedReport { keys, settings: file.settings }
}
