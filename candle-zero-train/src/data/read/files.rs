//! Which files a dataset has, and the format of each.

use std::collections::HashMap;
use std::fmt;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use candle_core::{Error, Result, bail};

use super::splits::{self, Purpose};
use super::{card, packed, unreadable};
use crate::data::fields::is_among;
use crate::data::listed;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Format {
    Json,
    /// With the separator to assume if the header has none.
    Table(u8),
    Parquet,
    Arrow,
    Workbook,
    Text,
}

const ENDINGS: [(&str, Format); 10] = [
    (".jsonl", Format::Json),
    (".ndjson", Format::Json),
    (".json", Format::Json),
    (".csv", Format::Table(b',')),
    (".tsv", Format::Table(b'\t')),
    (".parquet", Format::Parquet),
    (".arrow", Format::Arrow),
    (".xlsx", Format::Workbook),
    (".xlsm", Format::Workbook),
    (".txt", Format::Text),
];
/// How the files of binary formats begin. Arrow has a form for files and one for streams.
const MARKS: [(&[u8], Format); 3] = [(b"PAR1", Format::Parquet), (b"ARRO", Format::Arrow), (&[0xff; 4], Format::Arrow)];
/// The names of files that describe a dataset, and those that `datasets` writes beside one.
const PAPERS: &str = "readme license licenses licence licences copying copyright notice citation changelog authors \
    requirements";
const RECORDS: [&str; 6] =
    ["config.json", "dataset_info.json", "dataset_infos.json", "dataset_dict.json", SAVED_STATE, "dummy_data.zip"];
/// Lists the files that `save_to_disk` wrote last. Older ones and the caches of `map` may lie beside them.
const SAVED_STATE: &str = "state.json";
/// Links can make a circle of folders.
const MAX_DEPTH: usize = 8;

impl Format {
    fn named(name: &str) -> Option<Self> {
        Self::with_stem(name).map(|(format, _)| format)
    }

    fn with_stem(name: &str) -> Option<(Self, String)> {
        let name = name.to_lowercase();
        let name = packed::ENDINGS.iter().find_map(|ending| name.strip_suffix(ending)).unwrap_or(&name);
        ENDINGS.into_iter().find_map(|(ending, format)| Some((format, name.strip_suffix(ending)?.to_owned())))
    }

    /// A file that neither its first bytes nor its name explain, such as a pipe, is taken for JSON.
    fn of(path: &Path) -> Self {
        let mut start = [0; 4];
        if path.is_file() {
            // Whatever is wrong with the file is reported when its rows are read.
            _ = File::open(path).and_then(|mut file| file.read_exact(&mut start));
        }
        let marked = MARKS.into_iter().find(|(mark, _)| start == **mark).map(|(_, format)| format);
        marked.or(Self::named(&path.to_string_lossy())).unwrap_or(Self::Json)
    }

    pub(super) fn endings() -> String {
        ENDINGS.map(|(ending, _)| ending).join(", ")
    }
}

/// A file, or one member of a zip archive.
pub(in crate::data) struct Source {
    pub path: PathBuf,
    pub(super) member: Option<String>,
    pub(super) format: Format,
}

impl Source {
    /// All that decides its rows besides the file's bytes.
    pub fn reading(&self) -> String {
        format!("{:?} {:?}", self.format, self.member)
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.path.display())?;
        self.member.iter().try_for_each(|member| write!(f, " ({})", member.escape_debug()))
    }
}

/// At least one.
pub(in crate::data) struct Files(Vec<Source>);

impl Files {
    /// The files in the order given. A folder or an archive stands for its files of the split that is wanted, in the
    /// order of their names.
    pub fn list(paths: &[impl AsRef<Path>], purpose: Purpose) -> Result<Self> {
        let mut files = Vec::new();
        for path in paths.iter().map(AsRef::as_ref) {
            let mut chosen = vec![path.to_owned()];
            if path.metadata().map_err(|error| unreadable(path, error))?.is_dir() {
                let names = names_below(path, 0).map_err(|error| unreadable(path, error))?;
                let read = |name: &str| std::fs::read_to_string(path.join(name));
                chosen = data_among(path, names, purpose, read)?.iter().map(|name| path.join(name)).collect();
            }
            for path in chosen {
                if !is_archive(&path.to_string_lossy()) {
                    files.push(Source { format: Format::of(&path), path, member: None });
                    continue;
                }
                let members = packed::members(&path).map_err(|error| unreadable(&path, error))?;
                let source =
                    |member: &str, format| Source { path: path.clone(), member: Some(member.to_owned()), format };
                // pandas names the one member of `data.zip` just `data`.
                if let [member] = &members[..]
                    && Format::named(member).is_none()
                    && (!member.contains('.') || path.file_stem().is_some_and(|stem| stem == member.as_str()))
                {
                    files.push(source(member, Format::Table(b',')));
                    continue;
                }
                let read = |name: &str| io::read_to_string(packed::stream(&source(name, Format::Text))?);
                for member in data_among(&path, members, purpose, read)? {
                    let Some(format) = Format::named(&member) else {
                        bail!("{} holds another archive: unpack it first", path.display())
                    };
                    files.push(source(&member, format));
                }
            }
        }
        if files.is_empty() {
            bail!("a dataset needs at least one file")
        }
        Ok(Self(files))
    }

    pub fn sources(&self) -> &[Source] {
        &self.0
    }

    /// A file that can be read only once, such as a pipe.
    pub fn stream(&self) -> Option<&Path> {
        self.0.iter().map(|source| source.path.as_path()).find(|file| !file.is_file())
    }
}

impl fmt::Display for Files {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0.len() {
            1 => write!(f, "{}", self.0[0]),
            files => write!(f, "{} and {} more file(s)", self.0[0], files - 1),
        }
    }
}

fn is_archive(name: &str) -> bool {
    name.to_lowercase().ends_with(".zip")
}

/// Also what macOS adds to an archive, and the file with which Excel locks a workbook.
fn is_hidden(name: &str) -> bool {
    [".", "__", "~$"].iter().any(|start| name.starts_with(start))
}

fn is_data(path: &str) -> bool {
    let name = path.rsplit('/').next().unwrap_or(path);
    !RECORDS.contains(&name.to_lowercase().as_str())
        && Format::named(name).map_or(is_archive(name), |format| format != Format::Text || !is_paper(name))
}

/// `NOTICE-en.txt` is one, and `notice_of_meeting.txt` is text to learn.
fn is_paper(name: &str) -> bool {
    let words: Vec<_> = name.split('.').next().unwrap_or(name).split(['-', '_', ' ']).collect();
    let is_shouted = !words[0].contains(char::is_lowercase) && (words.len() == 2 || words[0].starts_with("LICEN"));
    is_among(words[0], PAPERS) && (words.len() == 1 || is_shouted || is_among(words[0], "readme"))
}

/// The paths of all files below `folder`, with `/` between their parts.
fn names_below(folder: &Path, depth: usize) -> io::Result<Vec<String>> {
    let state = std::fs::read(folder.join(SAVED_STATE)).ok();
    let state = state.and_then(|state| serde_json::from_slice::<serde_json::Value>(&state).ok()).unwrap_or_default();
    if let Some(saved) = state["_data_files"].as_array() {
        return Ok(saved.iter().filter_map(|file| Some(file["filename"].as_str()?.to_owned())).collect());
    }
    let mut names = Vec::new();
    for entry in folder.read_dir()? {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy().into_owned();
        if !entry.path().is_dir() {
            names.push(name);
        } else if !is_hidden(&name) && depth < MAX_DEPTH {
            names.extend(names_below(&entry.path(), depth + 1)?.iter().map(|below| format!("{name}/{below}")));
        }
    }
    Ok(names)
}

fn data_among(
    within: &Path,
    mut names: Vec<String>,
    purpose: Purpose,
    read: impl Fn(&str) -> io::Result<String>,
) -> Result<Vec<String>> {
    let within = within.display();
    names.retain(|name| !name.split('/').any(is_hidden));
    names.sort();
    let data: Vec<_> = names.iter().map(String::as_str).filter(|name| is_data(name)).collect();
    if data.is_empty() {
        bail!("{within} has no data file in it: their names end in {}", Format::endings())
    }
    let refuse = |problem: String| Error::msg(format!("{within}: {problem}"));
    // An archive often holds one folder.
    let is_above_all = |folder: &&str| data.iter().all(|name| name.starts_with(folder));
    let folder = names.iter().filter_map(|name| name.strip_suffix("README.md")).find(is_above_all);
    let card = folder.and_then(|folder| read(&format!("{folder}README.md")).ok()).unwrap_or_default();
    let chosen = card::choose(&card, folder.unwrap_or_default(), &data, purpose).transpose();
    let chosen = chosen.unwrap_or_else(|| splits::choose_files(&data, purpose)).map_err(refuse)?;
    let (prose, tables): (Vec<&str>, Vec<&str>) =
        chosen.iter().partition(|name| Format::named(name) == Some(Format::Text));
    if !prose.is_empty() && !tables.is_empty() {
        bail!(
            "{within}: {} could be text to learn, or notes on {}. Give the files to learn by name",
            listed(prose.iter()),
            listed(tables.iter())
        )
    }
    let mut stems = HashMap::new();
    for name in &chosen {
        if let Some(twin) = Format::with_stem(name).and_then(|(_, stem)| stems.insert(stem, name)) {
            bail!(
                "{within}: {} may be the same rows twice: give the files to learn by name",
                listed([twin, name].iter())
            )
        }
    }
    tracing::info!("{within}: taking {}", listed(chosen.iter()));
    let others: Vec<_> = names.iter().filter(|name| chosen.binary_search(&name.as_str()).is_err()).collect();
    if !others.is_empty() {
        tracing::warn!("{within}: leaving out {}, which are no data of this split", listed(others.iter()));
    }
    Ok(chosen.into_iter().map(str::to_owned).collect())
}
