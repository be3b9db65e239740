//! The Hub's API for datasets and for uploads, with the storage that its large files go to, on this machine.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::process::Command;
use std::sync::{Arc, Mutex, MutexGuard};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::hub::{client_of, etag};

pub const TOKEN: &str = "hf_SECRET";

#[derive(Default)]
pub struct Repository {
    pub is_private: bool,
    /// What the last commit said of each file.
    pub files: BTreeMap<String, Value>,
}

#[derive(Default)]
pub struct State {
    /// The files of each commit of `owner/set`. The first is tagged `v1`, and the last is `main`.
    pub commits: Vec<BTreeMap<&'static str, String>>,
    pub models: BTreeMap<String, Repository>,
    /// Those whose path has the text get the status.
    pub failing: Option<(&'static str, u16)>,
    /// Each one's method and path.
    pub requests: Vec<String>,
    /// Of the large files' chunks, unpacked.
    pub stored_bytes: usize,
}

pub struct Hub {
    state: Arc<Mutex<State>>,
    address: SocketAddr,
    home: TempDir,
}

/// A status, header lines and a body.
type Answer = (u16, String, String);

fn ok(body: Value) -> Answer {
    (200, "content-type: application/json\r\n".to_owned(), body.to_string())
}

fn error(status: u16, code: &str) -> Answer {
    (status, format!("x-error-code: {code}\r\n"), json!({ "error": code }).to_string())
}

fn siblings(names: impl Iterator<Item = impl AsRef<str>>) -> Value {
    names.map(|name| json!({ "rfilename": name.as_ref() })).collect()
}

impl State {
    fn commit(&self, revision: &str) -> Option<(String, &BTreeMap<&'static str, String>)> {
        let hash = |at: usize| format!("{:a>40}", at + 1);
        let is_it = |at: &usize| {
            hash(*at) == revision || (revision, *at) == ("v1", 0) || (revision, *at + 1) == ("main", self.commits.len())
        };
        (0..self.commits.len()).find(is_it).map(|at| (hash(at), &self.commits[at]))
    }

    fn answer(&mut self, path: &str, body: &[u8], token: &str, own: SocketAddr) -> Answer {
        let fields: Value = serde_json::from_slice(body).unwrap_or_default();
        if let Some((_, status)) = self.failing.filter(|(text, _)| path.contains(text)) {
            return error(status, "Failing");
        }
        match Vec::from_iter(path.split('?').next().unwrap().split('/').skip(1))[..] {
            ["api", "datasets", "owner", "set", "revision", revision] => match self.commit(revision) {
                Some((hash, files)) => {
                    ok(json!({ "id": "owner/set", "sha": hash, "siblings": siblings(files.keys()) }))
                }
                None => error(404, "RevisionNotFound"),
            },
            ["datasets", "owner", "set", "resolve", revision, ref name @ ..] => {
                let (name, (hash, files)) = (name.join("/"), self.commit(revision).unwrap());
                (
                    200,
                    format!("x-repo-commit: {hash}\r\netag: \"{}\"\r\n", etag(&name, files[&*name].as_bytes())),
                    files[&*name].clone(),
                )
            }
            ["storage", ..] if token != "for storage" => error(401, "Unauthorized"),
            ["storage", _, "xorbs", ..] => {
                // Each chunk has a header of 8 bytes, with its packed and its unpacked size.
                let (size, mut rest) = (|at: &[u8]| u32::from_le_bytes([at[0], at[1], at[2], 0]) as usize, body);
                while rest.len() > 8 && rest[0] == 0 {
                    (self.stored_bytes, rest) = (self.stored_bytes + size(&rest[5..]), &rest[8 + size(&rest[1..])..]);
                }
                ok(json!({ "was_inserted": true }))
            }
            ["storage", "v1", "shards"] | ["storage", "shards"] => ok(json!({ "result": 1 })),
            ["storage", ..] => error(404, "NotFound"),
            _ if token != TOKEN => error(401, "Unauthorized"),
            ["api", "whoami-v2"] => ok(json!({ "name": "me", "type": "user" })),
            ["api", "repos", "create"] if fields["organization"] != "me" => error(403, "Forbidden"),
            ["api", "repos", "create"] => match format!("me/{}", fields["name"].as_str().unwrap()) {
                id if self.models.contains_key(&id) => (409, String::new(), json!({ "url": id }).to_string()),
                id => {
                    self.models.insert(
                        id.clone(),
                        Repository { is_private: fields["private"] == true, ..Repository::default() },
                    );
                    ok(json!({ "url": format!("http://{own}/{id}") }))
                }
            },
            ["api", "models", owner, name, ref rest @ ..] => match self.models.get_mut(&format!("{owner}/{name}")) {
                Some(model) => model.answer(rest, body, own),
                None => error(404, "RepoNotFound"),
            },
            [.., "info", "lfs", "objects", "batch"] => ok(json!({ "transfer": "xet", "objects": fields["objects"] })),
            _ => error(404, "RepoNotFound"),
        }
    }
}

impl Repository {
    fn answer(&mut self, path: &[&str], body: &[u8], own: SocketAddr) -> Answer {
        let mut lines = serde_json::Deserializer::from_slice(body).into_iter::<Value>().map(Result::unwrap);
        match path {
            [] => ok(json!({ "id": "an id", "private": self.is_private, "siblings": siblings(self.files.keys()) })),
            ["preupload", "main"] => {
                let mode = |file: &Value| {
                    if file["path"].as_str().unwrap().ends_with(".safetensors") { "lfs" } else { "regular" }
                };
                let each =
                    |file: &Value| json!({ "path": file["path"], "uploadMode": mode(file), "shouldIgnore": false });
                ok(
                    json!({ "files": Value::from_iter(lines.next().unwrap()["files"].as_array().unwrap().iter().map(each)) }),
                )
            }
            ["xet-write-token", "main"] => {
                ok(json!({ "accessToken": "for storage", "exp": u32::MAX, "casUrl": format!("http://{own}/storage") }))
            }
            ["commit", "main"] => {
                assert_eq!(lines.next().unwrap()["key"], "header");
                for line in lines {
                    let path = line["value"]["path"].as_str().unwrap().to_owned();
                    match line["key"].as_str().unwrap() {
                        "deletedFile" => drop(self.files.remove(&path).unwrap()),
                        key => {
                            assert_eq!(key, if path.ends_with(".safetensors") { "lfsFile" } else { "file" });
                            self.files.insert(path, line["value"].clone());
                        }
                    }
                }
                ok(json!({ "commitUrl": format!("http://{own}/commit"), "commitOid": "b".repeat(40) }))
            }
            _ => error(404, "NotFound"),
        }
    }
}

fn serve(state: &Mutex<State>, mut stream: TcpStream) -> std::io::Result<()> {
    let mut reader = BufReader::new(&stream);
    let head = Vec::from_iter(reader.by_ref().lines().map_while(|line| line.ok().filter(|line| !line.is_empty())));
    let header = |name: &str| head.iter().find_map(|line| line.strip_prefix(name)).unwrap_or_default();
    let mut body = vec![0; header("content-length: ").parse().unwrap_or(0)];
    reader.read_exact(&mut body)?;
    let Some([method, path, _]) =
        head.first().and_then(|line| <[_; 3]>::try_from(Vec::from_iter(line.split(' '))).ok())
    else {
        return Ok(());
    };
    let mut state = state.lock().unwrap();
    state.requests.push(format!("{method} {path}"));
    let (status, headers, body) = state.answer(path, &body, header("authorization: Bearer "), stream.local_addr()?);
    write!(stream, "HTTP/1.1 {status} Mock\r\nconnection: close\r\n{headers}content-length: {}\r\n\r\n", body.len())?;
    stream.write_all(if method == "HEAD" { &[] } else { body.as_bytes() })
}

impl Hub {
    pub fn new(state: State) -> Self {
        let (listener, state) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::new(Mutex::new(state)));
        let hub = Self { state: state.clone(), address: listener.local_addr().unwrap(), home: TempDir::new().unwrap() };
        std::thread::spawn(move || {
            for (stream, state) in listener.incoming().flatten().zip(std::iter::repeat(state)) {
                std::thread::spawn(move || serve(&state, stream));
            }
        });
        hub
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    pub fn client(&self, command: Command) -> Command {
        let mut own = client_of(self.address, self.home.path(), command);
        own.env("HF_TOKEN", TOKEN);
        own
    }
}
