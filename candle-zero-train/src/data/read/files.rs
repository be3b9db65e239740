//! Which files a dataset has, and the format of each.

use std::collections::HashMap;
use std::fmt;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use candle_core::{Error, Result, bail};

use super::splits::Purpose;
use super::{DataOrigin, card, packed, unreadable};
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
    /// The index of the value of `--data` that it came from.
    pub origin: usize,
}

impl Source {
    pub fn is_member(&self) -> bool {
        self.member.is_some()
    }

    /// Whether its rows may depend on what they are read for, as those of a workbook or a JSON object do.
    pub fn may_have_splits(&self) -> bool {
        self.format == Format::Workbook || self.to_string().to_lowercase().replace(".jsonl", "").contains(".json")
    }

    /// The same however its path is spelled.
    pub fn place(&self) -> (PathBuf, Option<&str>) {
        (self.path.canonicalize().unwrap_or(self.path.clone()), self.member.as_deref())
    }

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
pub(in crate::data) struct Files {
    sources: Vec<Source>,
    origins: Vec<DataOrigin>,
}

impl Files {
    /// The files in the order given. A folder, an archive or a dataset of the Hub stands for its files of the split that
    /// is wanted, in the order of their names.
    pub fn list(paths: &[impl AsRef<Path>], purpose: Purpose) -> Result<Self> {
        let origins = paths.iter().map(|path| DataOrigin::parse(path.as_ref())).collect::<Result<Vec<_>>>()?;
        let mut sources = Vec::new();
        for (index, origin) in origins.iter().enumerate() {
            if purpose == Purpose::Evaluation && origin.weight > 1.0 {
                bail!("{origin}: only training takes a row more than once, so give a weight of at most 1")
            }
            for path in files_of(origin, purpose)? {
                // The options of a folder have chosen among its files, and say nothing of an archive's.
                let of_archive = if path == origin.path { origin } else { &DataOrigin::parse(&path)? };
                match is_archive(&path.to_string_lossy()) {
                    true => sources.extend(members_of(of_archive, index, purpose)?),
                    false => sources.push(Source { format: Format::of(&path), path, member: None, origin: index }),
                }
            }
        }
        if sources.is_empty() {
            bail!("a dataset needs at least one file")
        }
        Ok(Self { sources, origins })
    }

    pub fn origins(&self) -> &[DataOrigin] {
        &self.origins
    }

    pub fn sources(&self) -> &[Source] {
        &self.sources
    }

    /// A file that can be read only once, such as a pipe.
    pub fn stream(&self) -> Option<&Path> {
        self.sources.iter().map(|source| source.path.as_path()).find(|file| !file.is_file())
    }
}

impl fmt::Display for Files {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.origins[..], self.sources.len()) {
            ([only], _) if only.hub_id().is_some() => write!(f, "{only}"),
            (_, 1) => write!(f, "{}", self.sources[0]),
            (_, files) => write!(f, "{} and {} more file(s)", self.sources[0], files - 1),
        }
    }
}

fn files_of(origin: &DataOrigin, purpose: Purpose) -> Result<Vec<PathBuf>> {
    if let Some(id) = origin.hub_id() {
        return fetch(id, origin, purpose);
    }
    let path = &origin.path;
    let is_folder = path.metadata().map_err(|error| unreadable(path, error))?.is_dir();
    if origin.revision.is_some() {
        bail!("{origin}: only a dataset of the Hub has revisions, and {} is on this machine", path.display())
    }
    if is_folder {
        let names = names_below(path, 0).map_err(|error| unreadable(path, error))?;
        let read = |name: &str| Ok(std::fs::read_to_string(path.join(name)).unwrap_or_default());
        return Ok(data_among(origin, names, purpose, read)?.iter().map(|name| path.join(name)).collect());
    }
    if !is_archive(&path.to_string_lossy()) {
        refuse_parts(origin)?;
    }
    Ok(vec![path.clone()])
}

fn refuse_parts(origin: &DataOrigin) -> Result<()> {
    if origin.subset.is_some() || origin.split.is_some() {
        bail!("{origin}: a single file has no subset or split to choose")
    }
    Ok(())
}

#[cfg(feature = "hub")]
fn fetch(id: &str, origin: &DataOrigin, purpose: Purpose) -> Result<Vec<PathBuf>> {
    let dataset = candle_zero_models::HubDataset::open(id, origin.revision.as_deref().unwrap_or("main"))?;
    tracing::info!("{id} is a dataset of the Hub, at revision={}", dataset.commit);
    let read = |name: &str| Ok(std::fs::read_to_string(&dataset.fetch(&[name])?[0])?);
    let chosen = data_among(origin, dataset.files.clone(), purpose, read)?;
    dataset.fetch(&Vec::from_iter(chosen.iter().map(String::as_str)))
}

#[cfg(not(feature = "hub"))]
fn fetch(id: &str, _: &DataOrigin, _: Purpose) -> Result<Vec<PathBuf>> {
    bail!("there is no file or folder `{id}`, and downloading from the Hub needs the Cargo feature `hub`")
}

fn members_of(archive: &DataOrigin, origin: usize, purpose: Purpose) -> Result<Vec<Source>> {
    let path = &archive.path;
    let members = packed::members(path).map_err(|error| unreadable(path, error))?;
    let source = |member: &str, format| Source { path: path.clone(), member: Some(member.to_owned()), format, origin };
    // pandas names the one member of `data.zip` just `data`.
    if let [member] = &members[..]
        && Format::named(member).is_none()
        && (!member.contains('.') || path.file_stem().is_some_and(|stem| stem == member.as_str()))
    {
        return refuse_parts(archive).map(|()| vec![source(member, Format::Table(b','))]);
    }
    let read =
        |name: &str| Ok(packed::stream(&source(name, Format::Text)).and_then(io::read_to_string).unwrap_or_default());
    let of_member = |member: &String| match Format::named(member) {
        Some(format) => Ok(source(member, format)),
        None => bail!("{} holds another archive: unpack it first", path.display()),
    };
    data_among(archive, members, purpose, read)?.iter().map(of_member).collect()
}

pub(super) fn is_data_name(name: &str) -> bool {
    Format::named(name).is_some() || is_archive(name)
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
    origin: &DataOrigin,
    mut names: Vec<String>,
    purpose: Purpose,
    read: impl Fn(&str) -> Result<String>,
) -> Result<Vec<String>> {
    let within = origin.path.display();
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
    let card = folder.map(|folder| read(&format!("{folder}README.md"))).transpose()?.unwrap_or_default();
    let chosen = card::choose(&card, folder.unwrap_or_default(), &data, origin, purpose).map_err(refuse)?;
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
    if !others.is_empty() && origin.hub_id().is_none() {
        tracing::warn!("{within}: leaving out {}, as no part of this split's data", listed(others.iter()));
    }
    Ok(chosen.into_iter().map(str::to_owned).collect())
}
