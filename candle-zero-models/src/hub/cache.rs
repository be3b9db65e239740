//! One repository's part of the cache that all Hub clients share, and the only way into it.
//!
//! hf-hub keeps whatever body a download gives it, an error page too. So it downloads into a staging cache with the
//! same layout, from which a file is moved here once it has been checked.

use std::fs::{self, File, TryLockError};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use candle_zero::Weights;
use sha1::{Digest, Sha1};
use sha2::Sha256;
use tempfile::TempDir;

const STAGING_PREFIX: &str = "candle-zero-staging-";
/// When this file was written, the Hub let a request wait in vain.
const SILENCE: &str = "candle-zero.silent";
/// No error page is larger.
pub(super) const PAGE_BYTES: u64 = 1 << 20;

pub(super) struct Cache {
    /// With `blobs`, `snapshots`, `refs` and `.no_exist`.
    repository: PathBuf,
    locks: PathBuf,
}

/// A host's one download from a repository. The folder goes before the lock does.
pub(super) struct Staging {
    root: TempDir,
    repository: PathBuf,
    _lock: File,
}

impl Cache {
    /// `kinds` is `models` or `datasets`.
    pub fn new(root: &Path, kinds: &str, id: &str) -> Self {
        let name = format!("{kinds}--{}", id.replace('/', "--"));
        Self { repository: root.join(&name), locks: root.join(".locks").join(name) }
    }

    /// Waits until no other process is downloading from this repository, but not for longer than `patience`.
    pub fn lock(&self, id: &str, patience: Duration) -> io::Result<Staging> {
        fs::create_dir_all(&self.locks)?;
        let path = self.locks.join("candle-zero.lock");
        // In a cache that several users share, the file may be another's.
        let lock = File::create(&path).or_else(|error| File::open(&path).map_err(|_| error))?;
        let mut since = None;
        while let Err(error) = lock.try_lock() {
            let TryLockError::WouldBlock = error else { return Err(error.into()) };
            if since.is_none() {
                tracing::info!("waiting for another process that is fetching `{id}`");
            }
            if since.get_or_insert_with(Instant::now).elapsed() > patience {
                return Err(io::Error::other("another process holds its lock"));
            }
            std::thread::sleep(Duration::from_millis(50));
        }
        for entry in fs::read_dir(&self.locks)?.flatten() {
            if entry.file_name().to_string_lossy().starts_with(STAGING_PREFIX) {
                // What a killed download has left only takes room.
                _ = fs::remove_dir_all(entry.path());
            }
        }
        let root = TempDir::with_prefix_in(STAGING_PREFIX, &self.locks)?;
        let repository = root.path().join(self.repository.file_name().unwrap_or_default());
        Ok(Staging { root, repository, _lock: lock })
    }

    /// Where we keep what the Hub last said that `revision` has. Other clients do not record that.
    pub fn listing_path(&self, revision: &str) -> PathBuf {
        self.repository.join("candle-zero").join(hexadecimal(&Sha1::digest(revision)) + ".json")
    }

    pub fn note_silence(&self) {
        _ = fs::write(self.locks.join(SILENCE), "\n");
    }

    /// Whether any process has found that in the last minute.
    pub fn is_hub_silent(&self) -> bool {
        let noted = self.locks.join(SILENCE).metadata().and_then(|found| found.modified());
        noted.is_ok_and(|time| time.elapsed().is_ok_and(|age| age < Duration::from_secs(60)))
    }

    /// Records that the revision has no file `name`.
    pub fn note_absent(&self, commit: &str, name: &str) -> io::Result<()> {
        let folder = self.repository.join(".no_exist").join(commit);
        fs::create_dir_all(&folder).and_then(|()| fs::write(folder.join(name), ""))
    }

    /// Lets hf-hub find the contents that other revisions have brought, so that it does not download them again.
    /// Only a hash says that they are the same: a mirror may give one ETag to several files.
    pub fn lend_blobs(&self, staging: &Staging) -> io::Result<()> {
        let blobs = staging.repository.join("blobs");
        fs::create_dir_all(&blobs)?;
        let entries = fs::read_dir(self.repository.join("blobs")).into_iter().flatten().flatten();
        for entry in entries.filter(|entry| cfg!(unix) && hash_digits(&entry.path()).is_some()) {
            // Without the link, the file is downloaded.
            _ = fs::hard_link(entry.path(), blobs.join(entry.file_name()));
        }
        Ok(())
    }

    /// Moves the staged `file` and its `blob` here, in an order that leaves no link without its target. A blob whose name
    /// is no hash takes the place of its link, or it could replace that of another file.
    pub fn admit(&self, staging: &Staging, file: &Path, blob: &Path) -> io::Result<PathBuf> {
        File::open(file).and_then(|file| if cfg!(unix) { file.sync_all() } else { Ok(()) })?;
        match hash_digits(blob) {
            Some(_) => self.take(staging, blob).map(drop)?,
            None => fs::rename(fs::canonicalize(file)?, file)?,
        }
        self.take(staging, file)
    }

    /// Moves here what hf-hub has noted: which commit is the newest, and which files it lacks.
    pub fn admit_notes(&self, staging: &Staging) -> io::Result<()> {
        let mut due = vec![staging.repository.join("refs"), staging.repository.join(".no_exist")];
        while let Some(path) = due.pop() {
            if path.is_dir() {
                due.extend(fs::read_dir(path)?.flatten().map(|entry| entry.path()));
            } else if path.is_file() {
                self.take(staging, &path)?;
            }
        }
        Ok(())
    }

    fn take(&self, staging: &Staging, staged: &Path) -> io::Result<PathBuf> {
        let target = self.repository.join(staged.strip_prefix(&staging.repository).map_err(io::Error::other)?);
        fs::create_dir_all(target.parent().unwrap_or(&self.repository))?;
        fs::rename(staged, &target).map(|()| target)
    }
}

impl Staging {
    pub fn root(&self) -> &Path {
        self.root.path()
    }

    /// For a second copy of a file. It is cleared too.
    pub fn spare(&self) -> PathBuf {
        self.repository.join("spare")
    }

    pub fn clear(&self) -> io::Result<()> {
        if self.repository.exists() { fs::remove_dir_all(&self.repository) } else { Ok(()) }
    }

    /// Where the contents of the staged `file` are, under the name of their ETag.
    pub fn blob_of(&self, file: &Path) -> io::Result<PathBuf> {
        let blobs = self.repository.join("blobs");
        match fs::read_link(file) {
            Ok(target) => Ok(blobs.join(target.file_name().unwrap_or_default())),
            // On Windows the file is a copy, of the only blob.
            Err(error) => Ok(fs::read_dir(blobs)?.next().ok_or(error)??.path()),
        }
    }
}

/// The name of `blob` if it is a hash, as a mirror's ETags need not be: Git's, or for a large file SHA-256.
fn hash_digits(blob: &Path) -> Option<&str> {
    let name = blob.file_name()?.to_str()?;
    ([40, 64].contains(&name.len()) && name.bytes().all(|byte| byte.is_ascii_hexdigit())).then_some(name)
}

/// Whether `blob` has the hash that it is named after. `None` if its name is no hash.
pub(super) fn has_its_hash(blob: &Path) -> io::Result<Option<bool>> {
    let Some(name) = hash_digits(blob) else { return Ok(None) };
    let file = File::open(blob)?;
    let hash = match name.len() {
        40 => hash_of(Sha1::new_with_prefix(format!("blob {}\0", file.metadata()?.len())), file)?,
        _ => hash_of(Sha256::new(), file)?,
    };
    Ok(Some(hash.eq_ignore_ascii_case(name)))
}

pub(super) fn are_alike(first: &Path, second: &Path) -> io::Result<bool> {
    Ok(hash_of(Sha256::new(), File::open(first)?)? == hash_of(Sha256::new(), File::open(second)?)?)
}

fn hexadecimal(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

fn hash_of(mut hasher: impl Digest, mut file: File) -> io::Result<String> {
    let mut buffer = vec![0; 1 << 20];
    loop {
        match file.read(&mut buffer)? {
            0 => return Ok(hexadecimal(&hasher.finalize())),
            len => hasher.update(&buffer[..len]),
        }
    }
}

/// Whether a client that checks nothing has cached an error page as `file`. A wrong hash alone does not show that:
/// people edit a cached configuration, and their change must stay.
pub(super) fn is_error_page(file: &Path) -> bool {
    let judge = || -> io::Result<bool> {
        let blob = fs::canonicalize(file)?;
        Ok(blob.metadata()?.len() <= PAGE_BYTES && has_its_hash(&blob)? != Some(true) && !fits_its_name(file)?)
    };
    judge().unwrap_or(false)
}

/// Whether `file` may be what its name says, as an empty one, half of one or a web page is not.
pub(super) fn fits_its_name(file: &Path) -> io::Result<bool> {
    let ends_in = |wanted: &str| file.extension().is_some_and(|end| end == wanted);
    if ends_in("safetensors") || ends_in("bin") {
        return Ok(Weights::open(&[file]).is_ok());
    }
    let bytes = fs::read(file)?.to_ascii_lowercase();
    let text = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).trim_ascii();
    let starts = ["<!", "<?xml", "<html", "<head>", "<body", "<title>", "<h1>", "{\"error\""];
    let is_page = starts.iter().any(|start| text.starts_with(start.as_bytes()));
    Ok(!text.is_empty() && !is_page && (!ends_in("json") || text.ends_with(b"}") || text.ends_with(b"]")))
}
