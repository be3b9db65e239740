//! The Hub client, against a mock on this machine that fails in each way that the real one can.

use std::collections::BTreeMap;
use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use candle_zero::error::cause;
use candle_zero_models::{HubError, ModelFolder};
use serde_json::json;
use sha1::{Digest, Sha1};
use sha2::Sha256;
use tempfile::TempDir;

use crate::support::*;

const ID: &str = "owner/model";
const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
const WEIGHTS: &str = "model.safetensors";
const PAGE: &[u8] = b"<!DOCTYPE html><title>Try again later</title>";
/// The name under which the list of files is asked for.
const LIST: &str = "the list";

/// How the mock answers one request.
#[derive(Clone, Copy, Debug)]
enum Answer {
    Right,
    /// An error page with this status and these header lines.
    Page(u16, &'static str),
    /// Half of the body that was announced, and then the connection ends.
    CutShort,
    /// Half of the body, announced as all.
    Half,
    OneWrongByte,
    StallsInBody,
    Silent,
    /// Right, but with an ETag that is no hash.
    Opaque,
    /// Right, but with no length, and with one ETag for all files.
    Bare,
    /// The same, with this status and this body.
    BareText(u16, &'static str),
}

#[derive(Clone)]
struct Request {
    is_get: bool,
    name: String,
    /// How many such requests came before it.
    earlier: usize,
    at: Instant,
}

type Files = BTreeMap<String, Vec<u8>>;
type Plan = Box<dyn Fn(&Request) -> Answer + Send>;

struct State {
    files: Files,
    plan: Mutex<Plan>,
    requests: Mutex<Vec<Request>>,
    is_closed: AtomicBool,
}

/// A server with one model, and a home for its clients.
struct Hub {
    state: Arc<State>,
    address: SocketAddr,
    home: TempDir,
}

pub fn etag(name: &str, contents: &[u8]) -> String {
    let hash = match name.ends_with(".safetensors") {
        true => Sha256::digest(contents).to_vec(),
        false => Sha1::digest([format!("blob {}\0", contents.len()).as_bytes(), contents].concat()).to_vec(),
    };
    hash.iter().map(|byte| format!("{byte:02x}")).collect()
}

impl State {
    fn serve(&self, mut stream: TcpStream) -> std::io::Result<()> {
        let lines = BufReader::new(&stream).lines().map_while(|line| line.ok().filter(|line| !line.is_empty()));
        let Some(first) = lines.collect::<Vec<_>>().into_iter().next() else { return Ok(()) };
        let (is_get, path) = (first.starts_with("GET"), first.split(' ').nth(1).unwrap());
        let name = path.split_once("/resolve/").map_or(LIST, |(_, rest)| rest.split_once('/').unwrap().1);
        let answer = {
            let mut requests = self.requests.lock().unwrap();
            let earlier = requests.iter().filter(|other| (other.is_get, &*other.name) == (is_get, name)).count();
            requests.push(Request { is_get, name: name.to_owned(), earlier, at: Instant::now() });
            self.plan.lock().unwrap()(requests.last().unwrap())
        };
        let commit = format!("x-repo-commit: {COMMIT}\r\n");
        let (status, headers, mut body) = match (answer, self.files.get(name)) {
            (Answer::Silent, _) => return stream.read(&mut [0]).map(drop),
            (Answer::Page(status, headers), _) => (status, headers.to_owned(), PAGE.to_vec()),
            _ if !path.contains(ID) => (404, String::new(), Vec::new()),
            (Answer::Bare, Some(file)) => (200, format!("{commit}etag: \"1\"\r\n"), file.clone()),
            (Answer::BareText(status, text), _) => (status, format!("{commit}etag: \"1\"\r\n"), text.into()),
            (Answer::Opaque | Answer::Half, Some(file)) => {
                (200, format!("{commit}etag: W/\"v{}\"\r\n", file.len()), file.clone())
            }
            (_, Some(file)) => (200, format!("{commit}etag: \"{}\"\r\n", etag(name, file)), file.clone()),
            _ if name == LIST => {
                let files: Vec<_> = self.files.keys().map(|name| json!({ "rfilename": name })).collect();
                (200, String::new(), json!({ "id": ID, "siblings": files }).to_string().into_bytes())
            }
            _ => (404, commit, Vec::new()),
        };
        let (all, half) = (body.len(), body.len() / 2);
        let (announced, sent) = match answer {
            Answer::CutShort | Answer::StallsInBody => (all, half),
            Answer::Half => (half, half),
            _ => (all, all),
        };
        if let Answer::OneWrongByte = answer {
            body[all - 1] ^= 1;
        }
        let length = match answer {
            Answer::Bare | Answer::BareText(..) => String::new(),
            _ => format!("content-length: {announced}\r\n"),
        };
        write!(stream, "HTTP/1.1 {status} Mock\r\nconnection: close\r\n{headers}{length}\r\n")?;
        stream.write_all(&body[..if is_get { sent } else { 0 }])?;
        // Until the client gives up.
        if let Answer::StallsInBody = answer { stream.read(&mut [0]).map(drop) } else { Ok(()) }
    }
}

/// Makes `command` a client that knows no other Hub, cache or token.
pub fn client_of(address: SocketAddr, home: &Path, mut command: Command) -> Command {
    for (name, _) in std::env::vars_os() {
        let upper = name.to_string_lossy().to_uppercase();
        if upper.starts_with("HF_") || upper.starts_with("HUGGINGFACE_") || upper.ends_with("_PROXY") {
            command.env_remove(name);
        }
    }
    command.env("HF_ENDPOINT", format!("http://{address}")).env("HF_HOME", home);
    command
}

fn files_of(folder: &Path, names: &[&str]) -> Files {
    names.iter().map(|name| ((*name).to_owned(), fs::read(folder.join(name)).unwrap())).collect()
}

fn llama() -> Files {
    files_of(&case("llama"), &["config.json", WEIGHTS])
}

impl Hub {
    fn new(files: Files) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let plan: Mutex<Plan> = Mutex::new(Box::new(|_| Answer::Right));
        let state = Arc::new(State { files, plan, requests: Mutex::default(), is_closed: false.into() });
        let hub = Self { state: state.clone(), address: listener.local_addr().unwrap(), home: TempDir::new().unwrap() };
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten().take_while(|_| !state.is_closed.load(Ordering::Relaxed)) {
                let state = state.clone();
                std::thread::spawn(move || state.serve(stream));
            }
        });
        hub
    }

    /// Also forgets the requests so far.
    fn answers(&self, plan: impl Fn(&Request) -> Answer + Send + 'static) {
        self.state.requests.lock().unwrap().clear();
        *self.state.plan.lock().unwrap() = Box::new(plan);
    }

    /// Answers so to the first `times` downloads of the weights.
    fn fails_weights(&self, times: usize, answer: Answer) {
        self.answers(move |request| match request {
            Request { is_get: true, name, earlier, .. } if name == WEIGHTS && *earlier < times => answer,
            _ => Answer::Right,
        });
    }

    fn requests(&self) -> Vec<Request> {
        self.state.requests.lock().unwrap().clone()
    }

    fn downloads(&self, name: &str) -> usize {
        self.requests().iter().filter(|request| request.is_get && request.name == name).count()
    }

    fn client(&self, command: Command) -> Command {
        client_of(self.address, self.home.path(), command)
    }

    fn training(&self, model: &str, output: &Path, flags: &str) -> Command {
        let data = case("llama").join("train.jsonl");
        self.client(train_command(Path::new(model), &data, output, &format!("--max-steps 1 {flags}")))
    }

    fn train_with(&self, variables: &[(&str, &str)]) -> Exit {
        run(self.training(ID, TempDir::new().unwrap().path(), "").envs(variables.iter().copied()))
    }

    fn train(&self) -> Exit {
        self.train_with(&[])
    }

    fn cache(&self) -> PathBuf {
        self.home.path().join("hub/models--owner--model")
    }

    fn snapshot(&self) -> PathBuf {
        self.cache().join("snapshots").join(COMMIT)
    }

    /// As another client leaves it: with no note of the files that the model lacks.
    #[cfg(unix)]
    fn fill_cache(&self, commit: &str) {
        let (cache, snapshot) = (self.cache(), self.cache().join("snapshots").join(commit));
        for folder in [&cache.join("blobs"), &cache.join("refs"), &snapshot] {
            fs::create_dir_all(folder).unwrap();
        }
        fs::write(cache.join("refs/main"), commit).unwrap();
        for (name, contents) in &self.state.files {
            let blob = format!("blobs/{}", etag(name, contents));
            fs::write(cache.join(&blob), contents).unwrap();
            std::os::unix::fs::symlink(format!("../../{blob}"), snapshot.join(name)).unwrap();
        }
    }

    /// The cache has nothing but true copies, and no download has left anything behind.
    #[track_caller]
    fn assert_cache_is_clean(&self) {
        for blob in names_in(&self.cache().join("blobs")) {
            let contents = fs::read(self.cache().join("blobs").join(&blob)).unwrap();
            assert!(self.state.files.values().any(|file| *file == contents), "{blob}");
        }
        assert_eq!(names_in(&self.home.path().join("hub/.locks/models--owner--model")), ["candle-zero.lock"]);
    }
}

impl Drop for Hub {
    fn drop(&mut self) {
        self.state.is_closed.store(true, Ordering::Relaxed);
        _ = TcpStream::connect(self.address);
    }
}

/// At the same time, since each mostly waits.
fn for_each<T: Send>(cases: impl IntoIterator<Item = T>, test: impl Fn(T) + Sync) {
    let test = &test;
    std::thread::scope(|scope| cases.into_iter().for_each(|case| drop(scope.spawn(move || test(case)))));
}

#[track_caller]
fn assert_refused(exit: &Exit, words: &str) {
    assert!(exit.code == Some(2) && exit.stderr.contains(words), "{}", exit.stderr);
}

#[test]
fn a_model_comes_with_its_templates_and_nothing_else_and_then_needs_no_hub() {
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join(WEIGHTS), "").unwrap();
    save_in_parts(read_tensors(case("llama").join(WEIGHTS)), folder.path());
    let parts = ["model.safetensors.index.json", "part-1.safetensors", "part-2.safetensors"];
    let mut files = files_of(folder.path(), &parts);
    files.extend(files_of(&case("llama"), &["config.json"]));
    let template = "additional_chat_templates/tool_use.jinja";
    for name in [template, "additional_chat_templates/../../escaped.jinja", "README.md", "pytorch_model.bin"] {
        files.insert(name.to_owned(), name.into());
    }
    let (hub, output) = (Hub::new(files), TempDir::new().unwrap());

    run(hub.client(command()).args(["plan", "--model", ID])).success();
    assert_eq!(names_in(&hub.snapshot()), ["additional_chat_templates", "config.json"]);
    assert_refused(&hub.train_with(&[("HF_HUB_OFFLINE", "1")]), "not in the Hub cache, and HF_HUB_OFFLINE is set");
    run(&mut hub.training(ID, output.path(), "")).success();
    assert_eq!(names_in(&hub.snapshot())[2..], parts);
    assert_eq!(fs::read_to_string(output.path().join(template)).unwrap(), template);
    assert!(hub.requests().iter().all(|request| !request.name.contains("escaped")));
    hub.assert_cache_is_clean();

    hub.answers(|_| Answer::Page(500, ""));
    hub.train().success();
    hub.train_with(&[("HF_HUB_OFFLINE", "1")]).success();
    assert_eq!(hub.requests().len(), 0);
}

#[test]
fn a_download_that_goes_wrong_once_is_repeated() {
    use Answer::*;
    for_each([Page(200, ""), Page(503, ""), CutShort, Half, OneWrongByte, StallsInBody, Silent], |answer| {
        let hub = Hub::new(llama());
        hub.fails_weights(1, answer);
        let exit = hub.train_with(&[("HF_HUB_DOWNLOAD_TIMEOUT", "2"), ("HF_HUB_ETAG_TIMEOUT", "1e30")]).success();
        assert!(exit.stderr.contains("is tried again"), "{answer:?}: {}", exit.stderr);
        assert!(fs::read(hub.snapshot().join(WEIGHTS)).unwrap() == hub.state.files[WEIGHTS], "{answer:?}");
        hub.assert_cache_is_clean();
    });
}

#[test]
fn what_stays_wrong_is_named_and_never_cached() {
    use Answer::*;
    let cases = [
        (Page(403, ""), "denies access"),
        (Page(502, ""), "status 502"),
        (OneWrongByte, "size and hash"),
        (CutShort, "cut short"),
    ];
    for_each(cases, |(answer, words)| {
        let hub = Hub::new(llama());
        hub.fails_weights(usize::MAX, answer);
        assert_refused(&hub.train(), words);
        hub.assert_cache_is_clean();
        hub.answers(|_| Right);
        hub.train().success();
    });
}

#[test]
fn a_hub_that_never_answers_is_given_up() {
    let hub = Hub::new(llama());
    hub.answers(|_| Answer::Silent);
    assert_refused(&hub.train_with(&[("HF_HUB_ETAG_TIMEOUT", "0.2")]), "HF_HUB_ETAG_TIMEOUT sets how many seconds");
    assert_refused(&hub.train_with(&[("HF_HUB_DOWNLOAD_TIMEOUT", "soon")]), "must be a number of seconds");
}

#[test]
fn a_companion_that_cannot_be_had_stops_a_first_download() {
    for_each(["chat_template.jinja", LIST], |name| {
        let hub = Hub::new(llama());
        hub.answers(move |request| if request.name == name { Answer::Page(500, "") } else { Answer::Right });
        assert_refused(&hub.train(), "status 500");
    });
}

#[test]
fn a_mirror_without_hashes_or_lists_is_checked_by_size() {
    let hub = Hub::new(llama());
    hub.answers(|request| match (request.is_get, &*request.name, request.earlier) {
        (_, LIST, _) => Answer::Page(404, ""),
        (true, WEIGHTS, 0) => Answer::Half,
        _ => Answer::Opaque,
    });
    assert!(hub.train().success().stderr.contains("without any additional_chat_templates"));
    assert!(files_of(&hub.snapshot(), &["config.json", WEIGHTS]) == llama());
}

#[test]
fn a_mirror_without_hashes_or_sizes_gives_each_file_and_no_error_page() {
    const NAME: &str = "merges.txt";
    let cases = [(503, "Busy", 1), (403, "Denied", 9), (404, "Gone", 1), (200, "", 3), (200, "<html>Log in", 3)];
    for_each(cases, |(status, text, times)| {
        let mut files = llama();
        files.insert(NAME.to_owned(), "a b\n".into());
        let hub = Hub::new(files);
        hub.answers(move |request| match request.is_get && request.name == NAME && request.earlier < times {
            true => Answer::BareText(status, text),
            false => Answer::Bare,
        });
        assert_eq!(hub.train().code, Some(if status == 403 { 2 } else { 0 }), "{status} {text}");
        hub.answers(|_| Answer::Bare);
        hub.train().success();
        assert!(files_of(&hub.snapshot(), &["config.json", NAME, WEIGHTS]) == hub.state.files, "{status} {text}");
    });
}

#[cfg(unix)]
#[test]
fn a_cached_model_waits_once_for_a_silent_hub_and_not_long_for_a_lock() {
    let hub = Hub::new(llama());
    hub.fill_cache(COMMIT);
    hub.answers(|_| Answer::Silent);
    for_each(0..3, |_| drop(hub.train_with(&[("HF_HUB_ETAG_TIMEOUT", "1")]).success()));
    assert_eq!(hub.requests().len(), 1);
    let lock = fs::File::open(hub.home.path().join("hub/.locks/models--owner--model/candle-zero.lock")).unwrap();
    lock.lock().unwrap();
    run(hub.client(command()).args(["plan", "--model", ID])).success();
}

#[test]
fn a_rate_limit_is_waited_out_unless_it_is_too_long() {
    // The status of a download costs one more request, which is refused too.
    for_each([(false, "config.json", 1), (true, LIST, 1), (true, WEIGHTS, 2)], |(is_get, name, refusals)| {
        let hub = Hub::new(llama());
        let is_refused =
            move |request: &Request| (request.is_get, &*request.name) == (is_get, name) && request.earlier < refusals;
        hub.answers(
            move |request| if is_refused(request) { Answer::Page(429, "retry-after: 2\r\n") } else { Answer::Right },
        );
        hub.train().success();
        let requests = hub.requests();
        let last = requests.iter().rposition(is_refused).unwrap();
        assert!(requests[last + 1].at - requests[last].at >= Duration::from_secs(2), "{name}");
    });
    let hub = Hub::new(llama());
    hub.answers(|_| Answer::Page(429, "retry-after: 86400\r\n"));
    assert_refused(&hub.train(), "limits the rate");
    assert_eq!(hub.requests().len(), 1);
}

#[cfg(unix)]
#[test]
fn a_cached_model_trains_whatever_the_hub_answers() {
    use Answer::*;
    let pages = [200, 401, 403, 404, 503].map(|status| Page(status, ""));
    for_each(pages.into_iter().chain([Page(429, "retry-after: 300\r\n"), Silent]), |answer| {
        let hub = Hub::new(llama());
        hub.fill_cache(COMMIT);
        hub.answers(move |_| answer);
        hub.train_with(&[("HF_HUB_ETAG_TIMEOUT", "1500000000")]).success();
        assert!(!hub.cache().join(".no_exist").exists(), "{answer:?}");
    });
}

#[cfg(unix)]
#[test]
fn a_cached_error_page_is_replaced_but_an_edit_stays_and_an_older_revisions_file_serves() {
    let hub = Hub::new(llama());
    hub.fill_cache(COMMIT);
    let edited = [&hub.state.files["config.json"][..], b"\n"].concat();
    fs::write(hub.snapshot().join("config.json"), &edited).unwrap();
    fs::write(hub.snapshot().join(WEIGHTS), PAGE).unwrap();
    hub.train().success();
    assert_eq!(fs::read(hub.snapshot().join("config.json")).unwrap(), edited);

    let hub = Hub::new(llama());
    hub.fill_cache(&"f".repeat(40));
    fs::write(hub.cache().join("refs/main"), COMMIT).unwrap();
    hub.train().success();
    assert_eq!((hub.downloads(WEIGHTS), hub.snapshot().join(WEIGHTS).exists()), (0, true));
}

#[test]
fn processes_that_start_together_download_each_file_once() {
    let hub = Hub::new(llama());
    // The first try's pause keeps the download open while the others come.
    hub.fails_weights(1, Answer::CutShort);
    for_each(0..3, |_| drop(hub.train().success()));
    assert_eq!([hub.downloads("config.json"), hub.downloads(LIST), hub.downloads(WEIGHTS)], [1, 1, 2]);
}

#[test]
fn an_adapter_is_told_from_a_model_also_without_the_hub() {
    let mut files = files_of(&case("llama_lora").join("adapter"), &["adapter_model.safetensors"]);
    let mut config = read_json(case("llama_lora").join("adapter/adapter_config.json"));
    config["base_model_name_or_path"] = json!(case("llama_lora"));
    files.insert("adapter_config.json".to_owned(), config.to_string().into());
    let hub = Hub::new(files);
    hub.train().success();
    assert_eq!(names_in(&hub.snapshot()), ["adapter_config.json", "adapter_model.safetensors"]);
    fs::remove_dir_all(hub.cache().join(".no_exist")).unwrap();
    hub.answers(|_| Answer::Page(429, "retry-after: 300\r\n"));
    hub.train().success();
    hub.train_with(&[("HF_HUB_OFFLINE", "1")]).success();
}

#[test]
fn a_refusal_says_what_to_do_and_shows_no_secret() {
    let echo = "x-error-message: SECRET is no token\r\n";
    let cases = [
        (Answer::Page(401, "x-error-code: GatedRepo\r\n"), "gated: accept the terms"),
        (Answer::Page(401, echo), "the Hub has no such repository or denies access"),
        (Answer::Page(404, ""), "there is no folder `owner/model`, and its config.json cannot be fetched"),
        (Answer::Page(400, echo), "status 400"),
        (Answer::Page(200, ""), "makes no sense"),
    ];
    for_each(cases, |(answer, words)| {
        let hub = Hub::new(llama());
        hub.answers(move |_| answer);
        let endpoint = format!("http://me:SECRET@{}/SECRET", hub.address);
        let exit = hub.train_with(&[("HF_ENDPOINT", &endpoint), ("HF_TOKEN", "SECRET")]);
        assert_refused(&exit, words);
        assert!(!exit.stderr.contains("SECRET"), "{}", exit.stderr);
    });
    for (name, value) in [("HF_ENDPOINT", "me:SECRET@nowhere"), ("HF_HOME", "s3://me:SECRET@nowhere")] {
        let exit = Hub::new(llama()).train_with(&[(name, value)]);
        assert_refused(&exit, name);
        assert!(!exit.stderr.contains("SECRET"), "{}", exit.stderr);
    }
}

/// In a process of its own, since the environment names the Hub.
#[test]
fn a_program_can_tell_a_gated_model_by_the_errors_type() {
    const MARK: &str = "CANDLE_ZERO_TEST_IS_CLIENT";
    if std::env::var_os(MARK).is_some() {
        return assert_eq!(cause(&ModelFolder::open(ID, true).unwrap_err()), Some(&HubError::Gated));
    }
    let hub = Hub::new(llama());
    hub.answers(|_| Answer::Page(403, "x-error-code: GatedRepo\r\n"));
    let mut client = hub.client(Command::new(std::env::current_exe().unwrap()));
    run(client.args(["--exact", "hub::a_program_can_tell_a_gated_model_by_the_errors_type"]).env(MARK, "1")).success();
    assert_eq!(hub.requests().len(), 1);
}
