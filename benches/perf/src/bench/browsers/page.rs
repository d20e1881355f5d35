//! The page, its files, and what it reports.

use std::{fs, io, path::Path};

use anyhow::{Context, Result, bail, ensure};
use qxdp_lab::random_bytes;
use serde::{Deserialize, Serialize};
use serde_json::Value;

const SCRIPT_BYTES: usize = 200_000;
const IMAGES: usize = 30;
/// An image is a square of this many pixels, in about 200 KB.
const IMAGE_SIDE: u32 = 256;
pub(super) const LARGE_FILES: usize = 5;
const LARGE_FILE_BYTES: usize = 5_000_000;

/// What a browser saw. All times are in milliseconds.
#[derive(Deserialize, Serialize)]
#[serde(rename_all(deserialize = "camelCase"))]
pub(super) struct Visit {
    /// From the start of the navigation to the script's last byte.
    pub(super) script: f64,
    /// How long a second script took, which the page asked for when the first image had come.
    pub(super) late_script: f64,
    /// From the start of the navigation to the `load` event.
    pub(super) load: f64,
    pub(super) files: [FileTimes; LARGE_FILES],
    protocols: Vec<String>,
    #[serde(skip_serializing)]
    checksums: Vec<u32>,
}

/// From the moment when the page asked for all the large files.
#[derive(Deserialize, Serialize)]
#[serde(rename_all(deserialize = "camelCase"))]
pub(super) struct FileTimes {
    pub(super) headers: f64,
    pub(super) first_byte: f64,
    pub(super) last_byte: f64,
}

#[derive(Default)]
pub(super) struct Page {
    /// Of each script's text, each image's pixels, and each large file.
    checksums: Vec<u32>,
}

impl Page {
    /// Writes `index.html`, and all that it loads.
    pub(super) fn write(www: &Path) -> io::Result<Self> {
        let mut checksums = Vec::new();
        for (seed, name) in (0..).zip(["script", "late"]) {
            let random = random_bytes(SCRIPT_BYTES / 2, seed);
            let text: String = random.iter().map(|byte| format!("{byte:02x}")).collect();
            let script = format!("document.documentElement.dataset.{name} = '{text}';");
            fs::write(www.join(format!("{name}.js")), script)?;
            checksums.push(checksum(text.as_bytes()));
        }

        let mut elements = Vec::new();
        for number in 0..IMAGES {
            let pixels = random_bytes(3 * IMAGE_SIDE.pow(2) as usize, 100 + number as u64);
            fs::write(www.join(format!("{number}.bmp")), bitmap(&pixels))?;
            // A bitmap has blue first. A canvas has red first, and adds the opacity.
            let on_canvas = pixels.chunks(3).flat_map(|pixel| [pixel[2], pixel[1], pixel[0], 255]);
            checksums.push(checksum(&on_canvas.collect::<Vec<u8>>()));
            elements.push(format!("<img src={number}.bmp width={IMAGE_SIDE} height={IMAGE_SIDE}>"));
        }
        elements.insert(IMAGES / 2, "<script src=script.js></script>".into());

        let mut names = Vec::new();
        for number in 0..LARGE_FILES {
            let name = format!("large-{number}.bin");
            let contents = random_bytes(LARGE_FILE_BYTES, 200 + number as u64);
            fs::write(www.join(&name), &contents)?;
            checksums.push(checksum(&contents));
            names.push(name);
        }

        let html = format!(
            "<!doctype html>\n<html data-files='{}'>\n<meta charset=utf-8>\n\
             <link rel=icon href=data:,>\n<script>{}</script>\n{}",
            names.join(" "),
            include_str!("page.js"),
            elements.join("\n"),
        );
        fs::write(www.join("index.html"), html)?;
        Ok(Self { checksums })
    }

    /// Finds the page's report in a browser's log. `None` means that it has yet to come.
    pub(super) fn visit_in(&self, log: &str) -> Result<Option<Visit>> {
        let report = log.split_once("outcome<").and_then(|(_, rest)| rest.split_once("}>"));
        let Some((report, _)) = report else { return Ok(None) };
        let report: Value = serde_json::from_str(&(report.replace('|', "\"") + "}"))
            .with_context(|| format!("the page said {report}"))?;
        if let Some(error) = report["error"].as_str() {
            bail!("the page failed: {error}");
        }

        let visit: Visit = serde_json::from_value(report).context("the page's report has a gap")?;
        ensure!(visit.protocols == ["h3"], "the run is void: it used {:?}", visit.protocols);
        ensure!(visit.checksums == self.checksums, "the bytes are not the files'");
        Ok(Some(visit))
    }
}

/// A BMP file, whose rows go from the top down.
fn bitmap(pixels: &[u8]) -> Vec<u8> {
    const HEADER_BYTES: u32 = 54;
    const INFO_BYTES: u32 = 40;
    const ONE_PLANE_OF_24_BITS: u32 = 1 | 24 << 16;

    let file_bytes = HEADER_BYTES + pixels.len() as u32;
    let height = IMAGE_SIDE.wrapping_neg();
    let mut file = b"BM".to_vec();
    for word in [file_bytes, 0, HEADER_BYTES, INFO_BYTES, IMAGE_SIDE, height, ONE_PLANE_OF_24_BITS]
    {
        file.extend(word.to_le_bytes());
    }
    file.resize(HEADER_BYTES as usize, 0);
    file.extend(pixels);
    file
}

/// FNV-1a, as in `page.js`.
fn checksum(bytes: &[u8]) -> u32 {
    bytes.iter().fold(0x811c_9dc5, |sum, &byte| (sum ^ u32::from(byte)).wrapping_mul(0x0100_0193))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn log(protocols: &str, checksum: u32) -> String {
        let files = ["{|headers|:1,|firstByte|:2,|lastByte|:3}"; LARGE_FILES].join(",");
        format!(
            "console.log: \"outcome<{{|script|:4,|lateScript|:4,|load|:5,|files|:[{files}],\
             |protocols|:[{protocols}],|checksums|:[{checksum}]}}>\"\n"
        )
    }

    #[test]
    fn a_visit_counts_only_if_it_is_whole_right_and_all_over_http_3() {
        let page = Page { checksums: vec![7] };
        let good = log("|h3|", 7);
        assert_eq!(page.visit_in(&good).unwrap().unwrap().files[4].first_byte, 2.0);
        assert!(page.visit_in(&good[..100]).unwrap().is_none());

        let error = |log: &str| page.visit_in(log).err().unwrap().to_string();
        assert!(error(&log("|h3|,|h2|", 7)).contains("void"));
        assert!(error(&log("|h3|", 8)).contains("not the files'"));
        assert!(error("outcome<{|error|:|status 503|}>").contains("status 503"));
    }
}
