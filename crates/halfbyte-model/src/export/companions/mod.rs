//! Gives an output folder every file of the source but its weights, and names what it leaves.

mod known;
mod weights;

use crate::error::IoContext;
use crate::listing::Listing;
use crate::{Result, Source, read_text, staging};
use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{Read, Write};
use std::path::Path;

/// The names that a note spells out.
const MAX_NAMES: usize = 20;
/// Copying more than this takes long enough to be announced.
const NOTICEABLE_BYTES: u64 = 200_000_000;
const LFS_POINTER: &[u8] = b"version https://git-lfs.github.com/spec/";

/// Fills `folder`, which will become `destination`. The source's weights take `weight_bytes`.
pub(super) fn copy(
    source: &Source,
    folder: &Path,
    destination: &Path,
    weight_bytes: u64,
) -> Result<()> {
    let (mut listing, mut guesses) = list(source, destination)?;
    weights::remove(source, &mut listing, weight_bytes)?;
    announce_size(source, &listing);

    let Listing { files, mut skipped } = listing;
    // Where letter case is ignored, `readme.md` would be found again as `README.md`.
    let listed = BTreeSet::from_iter(files.keys().map(|name| name.to_lowercase()));
    guesses.extend(known::usual_names().filter(|name| !listed.contains(&name.to_lowercase())));
    let mut has_tokenizer = false;
    for name in BTreeSet::from_iter(files.keys().chain(&guesses)) {
        match source.fetch(name)? {
            Some(path) if !path.is_dir() => {
                if is_lfs_pointer(&path) {
                    let remedy = "run `git lfs pull` and copy it again";
                    source.observer.notice(&format!("{name} is a Git LFS pointer; {remedy}"));
                }
                copy_file(
                    &path,
                    &folder.join(name),
                    &destination.join(name),
                    known::is_text(name),
                )?;
                has_tokenizer |= known::is_vocabulary(name);
                skipped.remove(name);
            }
            _ if !files.contains_key(name) => {}
            _ if source.is_uncached(name) => {
                skipped.insert(name.clone(), "not in the cache; go online for a whole copy".into());
            }
            _ => drop(skipped.insert(name.clone(), "listed, but not served".into())),
        }
    }
    announce_skipped(source, skipped);
    if !has_tokenizer {
        let model = source.name();
        source.observer.notice(&match source.is_uncached("tokenizer.json") {
            true => format!("the cache holds no tokenizer of {model}, so the output has none; go online to download it"),
            false => format!("{model} has no tokenizer, so the output has none"),
        });
    }
    Ok(())
}

/// The source's files, and more names to try if they cannot all be listed.
fn list(source: &Source, destination: &Path) -> Result<(Listing, BTreeSet<String>)> {
    let output = destination.canonicalize().ok();
    let objection = |name: &str| {
        let is_output = || source.folder().join(name).canonicalize().ok() == output;
        match name.ends_with('/') && output.is_some() && is_output() {
            true => Some("the output that is being replaced".into()),
            false => is_hidden(name).then(|| "hidden".into()),
        }
    };
    let on_disk = || Listing::of_folder(source.folder(), objection);
    Ok(match source.hub_listing() {
        None => (on_disk(), BTreeSet::new()),
        Some(Ok(files)) => (Listing { files, ..Listing::default() }, BTreeSet::new()),
        Some(Err(why)) => {
            source.observer.notice(&format!(
                "copying only the files of {} that are cached or have the usual names, since they \
                 cannot be listed: {why}",
                source.name()
            ));
            (on_disk(), known::referenced_names(source)?)
        }
    })
}

/// On a disk, `.git` and `.cache` describe the source's own files, and `.env` may hold secrets.
fn is_hidden(name: &str) -> bool {
    name.split('/').any(|part| part.starts_with('.') && part != ".gitattributes")
}

fn is_lfs_pointer(path: &Path) -> bool {
    let mut start = [0; LFS_POINTER.len()];
    let read = || File::open(path)?.read_exact(&mut start);
    path.is_file().then(read).is_some_and(|read| read.is_ok()) && start == LFS_POINTER
}

/// Errors in writing name `shown`. Text is written clean, and all else is streamed as it is.
fn copy_file(from: &Path, to: &Path, shown: &Path, is_text: bool) -> Result<()> {
    fs::create_dir_all(to.parent().unwrap_or(to)).writing(shown)?;
    let mut copy = File::create_new(to).writing(shown)?;
    if is_text {
        copy.write_all(read_text(from)?.as_bytes()).writing(shown)?;
    } else {
        std::io::copy(&mut File::open(from).reading(from)?, &mut copy).writing(shown)?;
    }
    copy.sync_all().writing(shown)
}

fn announce_size(source: &Source, listing: &Listing) {
    let total = listing.files.values().fold(0, |total: u64, &size| total.saturating_add(size));
    let largest = listing.files.iter().max_by_key(|&(_, size)| size);
    if let Some((largest, _)) = largest.filter(|_| total > NOTICEABLE_BYTES) {
        source.observer.notice(&format!(
            "copying {} MB that lie beside the weights; the largest file is {largest}",
            total / 1_000_000
        ));
    }
}

fn announce_skipped(source: &Source, skipped: BTreeMap<String, String>) {
    let mut names_by_reason = BTreeMap::<_, Vec<_>>::new();
    for (name, why) in skipped.into_iter().filter(|(name, _)| !name.contains(staging::PREFIX)) {
        names_by_reason.entry(why).or_default().push(name);
    }
    for (why, names) in names_by_reason {
        let (shown, rest) = names.split_at(names.len().min(MAX_NAMES));
        let more =
            if rest.is_empty() { String::new() } else { format!(" and {} more", rest.len()) };
        source.observer.notice(&format!("not copying {}{more}: {why}", shown.join(", ")));
    }
}
