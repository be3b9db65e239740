//! Requests to the Hub, with what hf-hub lacks: timeouts, waiting out a rate limit, and a check of what came.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use hf_hub::{HFClient, HFError, HFRepository, HFResult, RepoType, RepoTypeDataset, RepoTypeModel};

use super::HubError;
use super::cache::{self, Cache, Staging};
use super::watch::{self, Activity};

/// huggingface_hub's, for both of its variables.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);
/// For an answer that a run can do without.
const SHORT_TIMEOUT: Duration = Duration::from_secs(5);
/// The pauses between tries double from this.
const FIRST_PAUSE: Duration = Duration::from_millis(500);
const RETRIES: u32 = 4;
/// The Hub counts requests in windows of five minutes, so this outlasts one that has just begun.
const LONGEST_RATE_LIMIT: Duration = Duration::from_secs(600);

type Result<T> = std::result::Result<T, HubError>;

/// What the cache knows of a file.
pub(super) enum Cached {
    Present(PathBuf),
    Absent,
    Unknown,
}

/// How long the Hub may be silent, and the variable that says so.
#[derive(Clone, Copy)]
struct Timeout(Duration, &'static str);

impl Timeout {
    fn of(variable: &'static str) -> Result<Self> {
        let Some(text) = std::env::var_os(variable).filter(|text| !text.is_empty()) else {
            return Ok(Self(DEFAULT_TIMEOUT, variable));
        };
        let seconds = text.to_str().and_then(|text| text.trim().parse::<f64>().ok()).filter(|seconds| *seconds > 0.0);
        let seconds = seconds.ok_or(HubError::BadVariable { variable, expected: "a number of seconds above 0" })?;
        Ok(Self(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX), variable))
    }
}

pub(super) struct Client<'a, Kind: RepoType = RepoTypeModel> {
    id: &'a str,
    pub cache: Cache,
    /// Only ever asked what the cache has.
    cached: HFRepository<Kind>,
    /// From the first request on.
    online: Option<Arc<Online<Kind>>>,
    runtime: tokio::runtime::Runtime,
    /// For the start of an answer, and for each further part of a file.
    timeouts: [Timeout; 2],
    /// If not, a request gets one short try.
    pub is_patient: bool,
}

struct Online<Kind: RepoType> {
    staging: Staging,
    repository: HFRepository<Kind>,
}

fn repository<Kind: RepoType>(id: &str, cache: &Path) -> Result<HFRepository<Kind>> {
    // Its own retries come at once, whatever a rate limit says.
    let client = HFClient::builder().cache_dir(cache).retry_max_attempts(0).build().map_err(HubError::of_client)?;
    let (owner, name) = hf_hub::split_id(id);
    Ok(client.repository(Kind::default(), owner, name))
}

impl Client<'_> {
    /// The names of all files of the revision.
    pub fn list(&mut self, commit: &str) -> Result<Vec<String>> {
        let online = self.online()?;
        let request = || online.repository.info().revision(commit).expand(vec!["siblings".to_owned()]).send();
        let info = self.with_retries(|_| self.watch(request(), &Activity::default()))?;
        Ok(info.siblings.ok_or(HubError::NotFound)?.into_iter().map(|file| file.rfilename).collect())
    }
}

impl Client<'_, RepoTypeDataset> {
    /// The commit that the revision stands for now, and the names of all its files.
    pub fn list(&mut self, revision: &str) -> Result<(String, Vec<String>)> {
        let online = self.online()?;
        let request = || online.repository.info().revision(revision).send();
        let info = self.with_retries(|_| self.watch(request(), &Activity::default()))?;
        let (commit, files) = info.sha.zip(info.siblings).ok_or(HubError::BadAnswer)?;
        Ok((commit, files.into_iter().map(|file| file.rfilename).collect()))
    }
}

impl<'a, Kind: RepoType> Client<'a, Kind> {
    /// As the environment describes it. It must not be used on a thread of an async runtime.
    pub fn new(id: &'a str) -> Result<Self> {
        let root = hf_hub::resolve_cache_dir();
        // It would become a folder, and its password a part of the paths that checkpoints hold.
        if root.to_string_lossy().find("://").is_some_and(|scheme| scheme > 1) {
            return Err(HubError::Cache("it must be a folder, not an address".to_owned()));
        }
        Ok(Self {
            id,
            cache: Cache::new(&root, Kind::default().plural(), id),
            cached: repository(id, &root)?,
            online: None,
            runtime: watch::runtime()?,
            timeouts: [Timeout::of("HF_HUB_ETAG_TIMEOUT")?, Timeout::of("HF_HUB_DOWNLOAD_TIMEOUT")?],
            is_patient: true,
        })
    }

    /// Without a revision, at the newest that the cache knows.
    pub fn cached(&self, revision: Option<&str>, name: &str) -> Cached {
        let file = self.cached.download_file().filename(name).maybe_revision(revision);
        match self.runtime.block_on(file.local_files_only(true).send()) {
            Ok(file) if !cache::is_error_page(&file) => Cached::Present(file),
            Err(HFError::EntryNotFound { .. }) => Cached::Absent,
            _ => Cached::Unknown,
        }
    }

    /// Becomes the host's one client that may download from this repository. The cache may have gained files meanwhile.
    pub fn lock(&mut self) -> Result<()> {
        self.online().map(drop)
    }

    fn online(&mut self) -> Result<Arc<Online<Kind>>> {
        if let Some(online) = &self.online {
            return Ok(online.clone());
        }
        // Long enough for the other process to find that the Hub is silent.
        let patience = if self.is_patient { Duration::MAX } else { 2 * SHORT_TIMEOUT };
        let staging = self.cache.lock(self.id, patience).map_err(HubError::of_cache)?;
        let repository = repository(self.id, staging.root())?;
        Ok(self.online.insert(Arc::new(Online { staging, repository })).clone())
    }

    pub fn note_absent(&self, commit: &str, name: &str) -> Result<()> {
        self.cache.note_absent(commit, name).map_err(HubError::of_cache)
    }

    /// Brings a file into the cache.
    pub fn download(&mut self, revision: Option<&str>, name: &str) -> Result<PathBuf> {
        let online = self.online()?;
        let file = self.with_retries(|tries| {
            online.staging.clear().map_err(HubError::of_cache)?;
            // Only once, since the cache's own copy may be the damaged one.
            if tries == 0 {
                self.cache.lend_blobs(&online.staging).map_err(HubError::of_cache)?;
            }
            self.download_once(&online, revision, name)
        });
        if matches!(file, Ok(_) | Err(HubError::NotFound)) {
            self.cache.admit_notes(&online.staging).map_err(HubError::of_cache)?;
        }
        file
    }

    fn download_once(&self, online: &Online<Kind>, revision: Option<&str>, name: &str) -> Result<PathBuf> {
        let (Online { staging, repository }, activity) = (online, Arc::new(Activity::default()));
        let request = repository.download_file().filename(name).maybe_revision(revision).progress(activity.clone());
        let file = self.watch(request.send(), &activity)?;
        let blob = staging.blob_of(&file).map_err(HubError::of_cache)?;
        let is_right = match cache::has_its_hash(&blob).map_err(HubError::of_cache)? {
            Some(is_right) => is_right,
            None => self.is_right_without_hash(online, revision, name, &file, &activity)?,
        };
        if is_right {
            return self.cache.admit(staging, &file, &blob).map_err(HubError::of_cache);
        }
        // hf-hub does not look at the status of a download into a cache, but does at that of a stream.
        let request = repository.download_file_stream().filename(name).maybe_revision(revision).range(0..1);
        match self.watch(request.send(), &Activity::default()) {
            // The Hub has just said that it has the file.
            Ok(_) | Err(HubError::NotFound) => Err(HubError::WrongContents),
            Err(error) => Err(error),
        }
    }

    /// Where the size cannot tell `file` from an error page, a second download must agree with it: hf-hub looks at the
    /// status of one into a plain folder.
    fn is_right_without_hash(
        &self,
        online: &Online<Kind>,
        revision: Option<&str>,
        name: &str,
        file: &Path,
        first: &Activity,
    ) -> Result<bool> {
        // hf-hub reports 0 if no size was announced.
        let announced = first.announced_bytes.load(Ordering::Relaxed);
        let is_plausible = || Ok([0, file.metadata()?.len()].contains(&announced) && cache::fits_its_name(file)?);
        let is_plausible = is_plausible().map_err(HubError::of_cache)?;
        if !is_plausible || announced > cache::PAGE_BYTES {
            return Ok(is_plausible);
        }
        let (request, activity) = (online.repository.download_file().filename(name), Arc::new(Activity::default()));
        let request = request.maybe_revision(revision).local_dir(online.staging.spare()).progress(activity.clone());
        match self.watch(request.send(), &activity) {
            // The Hub has just said that it has the file.
            Err(HubError::NotFound) => Ok(false),
            second => cache::are_alike(file, &second?).map_err(HubError::of_cache),
        }
    }

    /// Runs `request` until it ends, or until a whole timeout has passed without `activity`.
    fn watch<T>(&self, request: impl Future<Output = HFResult<T>>, activity: &Activity) -> Result<T> {
        // Or each process of a host would wait in its turn, each time that it opens the model.
        if !self.is_patient && self.cache.is_hub_silent() {
            return Err(HubError::Stalled(self.timeouts[0].1));
        }
        let limits = self.timeouts.map(|own| if self.is_patient { own.0 } else { own.0.min(SHORT_TIMEOUT) });
        watch::until_silent(&self.runtime, request, activity, limits).unwrap_or_else(|| {
            if !self.is_patient {
                self.cache.note_silence();
            }
            Err(HubError::Stalled(self.timeouts[usize::from(activity.has_begun())].1))
        })
    }

    /// `request` is told how many tries have failed.
    fn with_retries<T>(&self, request: impl Fn(u32) -> Result<T>) -> Result<T> {
        let (mut failures, mut refusals, mut limited) = (0, 0, Duration::ZERO);
        loop {
            let error = match request(failures) {
                Err(error) if self.is_patient && error.may_pass() => error,
                outcome => return outcome,
            };
            let pause = if let HubError::RateLimited { retry_after } = error {
                let pause = rate_limit_pause(retry_after, refusals);
                (refusals, limited) = (refusals + 1, limited.saturating_add(pause));
                if limited > LONGEST_RATE_LIMIT {
                    return Err(error);
                }
                tracing::warn!("the Hub limits the rate of requests: waiting {:.0?}", pause);
                pause
            } else if failures < RETRIES {
                tracing::warn!("fetching `{}` failed, and is tried again: {error}", self.id);
                failures += 1;
                FIRST_PAUSE * (1 << (failures - 1))
            } else {
                return Err(error);
            };
            std::thread::sleep(pause);
        }
    }
}

/// As long as the Hub says, and longer with each refusal, so that a limit that stays is not hammered.
fn rate_limit_pause(retry_after: Option<Duration>, refusals: u32) -> Duration {
    let growing = |first: Duration| (first * (1 << refusals.min(7))).min(Duration::from_secs(60));
    retry_after.map_or(growing(Duration::from_secs(10)), |pause| pause.max(growing(FIRST_PAUSE)))
}
