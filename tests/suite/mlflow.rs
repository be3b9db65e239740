//! `--report-to mlflow`.

use std::net::{SocketAddr, TcpListener};

use crate::bad_input::assert_refusal;
use crate::resume::output::Output;
use crate::support::*;

fn train(output: &Output, server: SocketAddr) -> Exit {
    let mut command = output.command("--report-to mlflow --run-name first");
    run(command.env("MLFLOW_TRACKING_URI", format!("http://{server}")).env("MLFLOW_EXPERIMENT_NAME", "a & b")).success()
}

fn output() -> Output {
    Output::new("llama", "--ranks 2 --max-steps 4 --save-steps 2 --resume")
}

#[test]
fn a_server_that_never_answers_costs_a_notice() {
    let (silent, output) = (TcpListener::bind("127.0.0.1:0").unwrap(), output());
    let exit = train(&output, silent.local_addr().unwrap());
    assert!(exit.stderr.contains("MLflow may lack") && exit.stdout.contains("saved the model"), "{}", exit.stderr);
}

#[test]
fn a_missing_address_is_refused() {
    assert_refusal(
        &run(output().command("--report-to mlflow").env_remove("MLFLOW_TRACKING_URI")),
        &["MLFLOW_TRACKING_URI"],
    );
}

#[cfg(unix)]
mod served {
    use std::io::{Read, Write};
    use std::net::TcpStream;
    use std::process::{Command, Stdio};
    use std::time::Duration;

    use serde_json::{Value, json};
    use tempfile::TempDir;

    use super::*;
    use crate::resume::output::cut_back;

    fn ask(server: SocketAddr, method: &str, path: &str, body: &Value) -> Option<Value> {
        let (mut stream, mut answer, body) = (TcpStream::connect(server).ok()?, String::new(), body.to_string());
        let headers = format!("Host: {server}\r\nContent-Type: application/json\r\nContent-Length: {}", body.len());
        write!(stream, "{method} /api/2.0/mlflow/{path} HTTP/1.0\r\n{headers}\r\n\r\n{body}").ok()?;
        stream.read_to_string(&mut answer).ok()?;
        serde_json::from_str(answer.split_once("\r\n\r\n")?.1).ok()
    }

    #[test]
    #[ignore = "needs mlflow on the PATH"]
    fn a_real_server_has_the_settings_and_the_curve_after_a_resume() {
        struct Server(std::process::Child);
        impl Drop for Server {
            fn drop(&mut self) {
                // With its workers.
                _ = Command::new("sh")
                    .arg("-c")
                    .arg(format!("kill -9 -{}", self.0.id()))
                    .status()
                    .and_then(|_| self.0.wait());
            }
        }
        let (address, store) =
            (TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap(), TempDir::new().unwrap());
        let mut command = Command::new("mlflow");
        command
            .args("server --workers 1 --backend-store-uri sqlite:///runs.db --port".split(' '))
            .arg(address.port().to_string());
        command.envs([("MLFLOW_DISABLE_TELEMETRY", "true"), ("MLFLOW_SERVER_ENABLE_JOB_EXECUTION", "false")]);
        std::os::unix::process::CommandExt::process_group(command.current_dir(&store).stderr(Stdio::null()), 0);
        let _server = Server(command.stdout(Stdio::null()).spawn().unwrap());
        let runs = || ask(address, "POST", "runs/search", &json!({ "experiment_ids": ["0", "1"] }));
        assert!((0..240).inspect(|_| std::thread::sleep(Duration::from_millis(500))).any(|_| runs().is_some()));

        let output = output();
        train(&output, address);
        cut_back(&output, 2);
        let exit = train(&output, address);
        let (trained, all) = (Trained::of(output.folder, exit), runs().unwrap());
        let [run] = &all["runs"].as_array().unwrap()[..] else { panic!("{all}") };
        assert_eq!(["run_name", "status", "experiment_id"].map(|key| &run["info"][key]), ["first", "FINISHED", "1"]);
        assert!(run["data"]["params"].as_array().unwrap().contains(&json!({ "key": "max_steps", "value": "4" })));
        let path = format!("metrics/get-history?metric_key=loss&run_id={}", run["info"]["run_id"].as_str().unwrap());
        let curve = ask(address, "GET", &path, &json!({})).unwrap();
        let points = curve["metrics"].as_array().unwrap();
        assert_eq!(Vec::from_iter(points.iter().map(|point| &point["step"])), [1, 2, 3, 4, 3, 4]);
        for point in points {
            let expected = trained.series("loss")[point["step"].as_u64().unwrap() as usize - 1];
            assert_close(point["value"].as_f64().unwrap(), expected, 1e-12, "the loss");
        }
    }
}
