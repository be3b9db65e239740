//! `--config FILE`: a TOML file's keys become flags, by clap's own definitions of them.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use candle_core::{Error, Result, bail};
use clap::error::{ContextKind, ErrorKind};
use clap::parser::ValueSource;
use clap::{Arg, ArgAction, ArgMatches, Command};
use toml::de::{DeTable, DeValue};

const FLAG: &str = "config";
const MAX_BYTES: u64 = 1 << 20;

/// Adds the flag to a command that takes `train`'s.
pub fn with_flag(command: Command) -> Command {
    let help = "A TOML file with any of these flags as keys; flags that are given win";
    let flag = Arg::new(FLAG).long(FLAG).value_name("FILE").value_parser(clap::value_parser!(PathBuf)).help(help);
    if find(&command, "stage").is_some() { command.arg(flag.help_heading(None)) } else { command }
}

/// The ids of the flags that the user set, as opposed to those that have their default.
pub fn given(matches: &ArgMatches) -> Vec<&str> {
    let ids = matches.ids().map(clap::Id::as_str);
    ids.filter(|id| matches.value_source(id) == Some(ValueSource::CommandLine)).collect()
}

/// The program's arguments, with the file's keys among them.
pub fn expand(program: &Command, mut arguments: Vec<OsString>) -> Result<Vec<OsString>> {
    // Required flags may be in the file. Whatever else is wrong, the real parse finds again.
    let Ok(matches) = program.clone().ignore_errors(true).try_get_matches_from(&arguments) else {
        return Ok(arguments);
    };
    if let Some((name, matches)) = matches.subcommand()
        && let Some(command) = program.find_subcommand(name)
        && let Ok(Some(path)) = matches.try_get_one::<PathBuf>(FLAG)
    {
        let file = File { program, command, path, given: given(matches) };
        // At the end, where a flag with an optional value cannot take a positional argument for it.
        let end = arguments.iter().position(|argument| argument == "--").unwrap_or(arguments.len());
        arguments.splice(end..end, file.flags()?.into_iter().map(OsString::from));
    }
    Ok(arguments)
}

fn find<'a>(command: &'a Command, key: &str) -> Option<&'a Arg> {
    let names = |flag: &'a Arg| flag.get_long().into_iter().chain(flag.get_all_aliases().unwrap_or_default());
    command.get_arguments().find(|flag| names(flag).any(|name| name == key))
}

struct File<'a> {
    program: &'a Command,
    command: &'a Command,
    path: &'a Path,
    given: Vec<&'a str>,
}

impl File<'_> {
    fn flags(&self) -> Result<Vec<String>> {
        let path = self.path.display();
        // Each process of a run reads the file, so a pipe would not do.
        if self.path.metadata().is_ok_and(|file| !file.is_file() || file.len() > MAX_BYTES) {
            bail!("{path}: --config takes a regular file of up to 1 MiB");
        }
        let text =
            std::fs::read_to_string(self.path).map_err(|error| Error::msg(format!("cannot read {path}: {error}")))?;
        let place =
            |at: usize| format!("{path}, line {}", text.bytes().take(at).filter(|&byte| byte == b'\n').count() + 1);
        let table = DeTable::parse(&text).map_err(|error| {
            let place = error.span().map_or(path.to_string(), |span| place(span.start));
            Error::msg(format!("{place}: this is not valid TOML: {}", error.message()))
        })?;
        let mut entries: Vec<_> = table.get_ref().iter().collect();
        entries.sort_by_key(|(key, _)| key.span().start);

        let (mut flags, mut seen) = (Vec::new(), Vec::new());
        for (key, value) in entries {
            let (place, key, value) = (place(key.span().start), key.get_ref(), value.get_ref());
            let refuse = |reason: String| Error::msg(format!("{place}: `{key}` {reason}"));
            if value.is_table() {
                return Err(refuse(
                    "is a table: write every key at the top level, as in `learning_rate = 1e-4`".into(),
                ));
            }
            let Some(flag) = find(self.command, key).filter(|flag| flag.get_id() != FLAG) else {
                // So that one file serves all commands.
                if key != FLAG
                    && self.program.get_subcommands().any(|other| find(other, FLAG).and(find(other, key)).is_some())
                {
                    tracing::warn!("{place}: `{key}` has no effect: `{}` does not take it", self.command.get_name());
                    continue;
                }
                return Err(refuse(self.unknown(key)));
            };
            if seen.contains(&flag.get_id()) {
                return Err(refuse("is set twice, under two names".into()));
            }
            seen.push(flag.get_id());
            let words = self.words(flag, value).map_err(refuse)?;
            if !self.given.contains(&flag.get_id().as_str()) {
                flags.extend(words);
            }
        }
        Ok(flags)
    }

    /// What clap has against these words, other than that more are needed.
    fn refusal(&self, words: &[String]) -> Option<clap::Error> {
        let error = self.command.clone().no_binary_name(true).try_get_matches_from(words).err();
        error.filter(|error| error.kind() != ErrorKind::MissingRequiredArgument)
    }

    fn unknown(&self, key: &str) -> String {
        let error = self.refusal(&[format!("--{}=", key.to_lowercase().replace(['_', ' '], "-"))]);
        let similar = error.as_ref().and_then(|error| error.get(ContextKind::SuggestedArg)).map(ToString::to_string);
        let other_case = find(self.command, &key.to_lowercase()).and_then(Arg::get_long).filter(|&name| name != FLAG);
        match other_case.or(similar.as_deref()) {
            Some(name) => {
                format!("is not a setting: did you mean `{}`?", name.trim_start_matches('-').replace('-', "_"))
            }
            None => format!("is not a setting: `candle-zero {} --help` lists them", self.command.get_name()),
        }
    }

    /// What one would type for this value.
    fn words(&self, flag: &Arg, value: &DeValue) -> std::result::Result<Vec<String>, String> {
        let name = flag.get_long().unwrap_or_default();
        let word = |value: &DeValue| match value {
            DeValue::String(text) => Ok(format!("--{name}={text}")),
            DeValue::Integer(number) => Ok(format!("--{name}={number}")),
            DeValue::Float(number) => Ok(format!("--{name}={number}")),
            DeValue::Boolean(switch) => Ok(format!("--{name}={switch}")),
            other => Err(format!("cannot be a TOML {}", other.type_str())),
        };
        let takes_value = flag.get_action().takes_values();
        let may_stand_alone = flag.get_num_args().is_some_and(|count| count.min_values() == 0);
        let words = match value {
            DeValue::Boolean(on) if !takes_value || (may_stand_alone && self.refusal(&[word(value)?]).is_some()) => {
                Vec::from_iter(on.then(|| format!("--{name}")))
            }
            _ if !takes_value => return Err("must be true or false, without quotes".to_owned()),
            DeValue::Array(list) if matches!(flag.get_action(), ArgAction::Append) => {
                list.iter().map(|item| word(item.get_ref())).collect::<std::result::Result<_, _>>()?
            }
            single => vec![word(single)?],
        };
        // Checked alone, since the real parse could not say which line a bad value is from.
        match self.refusal(&words) {
            Some(error) => {
                let text = error.to_string();
                let first_paragraph = text.trim_start_matches("error: ").split("\n\n").next().unwrap_or_default();
                Err(format!("is refused: {}", first_paragraph.replace("\n ", "")))
            }
            None => Ok(words),
        }
    }
}
