//! Takes the snippets out of the guides, for `tests/guides.rs` to run.

use std::{env, fmt::Write, fs, path::Path};

const GUIDES: [&str; 3] = ["migrating", "configuring", "socket-options"];

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut source = String::new();
    for guide in GUIDES {
        let path = format!("../docs/{guide}.md");
        println!("cargo::rerun-if-changed={path}");
        for block in fs::read_to_string(&path)?.split("```").skip(1).step_by(2) {
            let (language, text) = block.split_once('\n').unwrap_or_default();
            match language.trim() {
                "rust" => source += text,
                // These need large crates, which the workspace does not compile.
                "rust,ignore" | "diff" => {}
                // A constant that no test reads fails the build too.
                other => writeln!(source, "const {}: &str = {text:?};", other.to_uppercase())?,
            }
        }
    }
    Ok(fs::write(Path::new(&env::var("OUT_DIR")?).join("snippets.rs"), source)?)
}
