//! The program, with nothing but Rust installed. The Python tests cover it in depth.

use std::process::Command;

#[test]
fn bench_runs_a_stored_checkpoint() {
    let model =
        concat!(env!("CARGO_MANIFEST_DIR"), "/../halfbyte-model/tests/fixtures/halfbyte-v1-q8_0");
    let output = Command::new(env!("CARGO_BIN_EXE_halfbyte"))
        .args(["bench", model, "--prompt-tokens", "4", "--tokens", "2", "--json"])
        .output()
        .unwrap();
    let result: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!((output.status.code(), result["format"].as_str()), (Some(0), Some("q8_0")));
}
