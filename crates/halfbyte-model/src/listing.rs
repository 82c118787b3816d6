//! The files in a folder and its subfolders.

use crate::files::stays_inside;
use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

/// Names are relative to the folder, with `/` between their parts.
#[derive(Default)]
pub(crate) struct Listing {
    /// The size of each file.
    pub(crate) files: BTreeMap<String, u64>,
    /// What was passed over, and why. A folder's name ends in `/`.
    pub(crate) skipped: BTreeMap<String, String>,
}

impl Listing {
    /// Follows links. `objection` gives the reason to pass over a name, if there is one.
    pub(crate) fn of_folder(root: &Path, objection: impl Fn(&str) -> Option<String>) -> Self {
        let mut walk = Walk { root, objection, linked: BTreeSet::new(), listing: Self::default() };
        let mut folders = vec![String::new()];
        while let Some(folder) = folders.pop() {
            match walk.visit(&folder) {
                Ok(subfolders) => folders.extend(subfolders),
                Err(error) => walk.skip(folder, format!("unreadable ({error})")),
            }
        }
        walk.listing
    }
}

struct Walk<'a, F> {
    root: &'a Path,
    objection: F,
    /// The folders that were entered through a link. Entering each once ends every loop.
    linked: BTreeSet<PathBuf>,
    listing: Listing,
}

impl<F: Fn(&str) -> Option<String>> Walk<'_, F> {
    /// Lists a folder's files, and returns its subfolders.
    fn visit(&mut self, folder: &str) -> std::io::Result<Vec<String>> {
        let place = self.root.join(folder);
        let mut entries = fs::read_dir(&place)?.collect::<Result<Vec<_>, _>>()?;
        entries.sort_by_key(fs::DirEntry::file_name);
        let mut subfolders = Vec::new();
        for entry in entries {
            let (path, own_name) = (entry.path(), entry.file_name());
            let metadata = fs::metadata(&path);
            let is_folder = metadata.as_ref().is_ok_and(fs::Metadata::is_dir);
            let slash = if is_folder { "/" } else { "" };
            let name = format!("{folder}{}{slash}", own_name.display());
            if let Some(why) = (self.objection)(&name) {
                self.skip(name, why);
                continue;
            }
            match metadata {
                _ if !own_name.to_str().is_some_and(stays_inside) => {
                    self.skip(name, "a name that is not valid on every system")
                }
                Err(_) => self.skip(name, "a broken link"),
                Ok(_) if is_folder && path.is_symlink() && !self.enter_link(&place, &path)? => {
                    self.skip(name, "a link to a folder that holds it, or a second link to one")
                }
                Ok(_) if is_folder => subfolders.push(name),
                Ok(file) if file.is_file() => drop(self.listing.files.insert(name, file.len())),
                Ok(_) => self.skip(name, "not a regular file"),
            }
        }
        Ok(subfolders)
    }

    /// Whether a link in the folder `place` leads somewhere new.
    fn enter_link(&mut self, place: &Path, link: &Path) -> std::io::Result<bool> {
        let target = link.canonicalize()?;
        let leads_up = place.canonicalize()?.starts_with(&target)
            || self.root.canonicalize()?.starts_with(&target);
        Ok(!leads_up && self.linked.insert(target))
    }

    fn skip(&mut self, name: String, why: impl Into<String>) {
        self.listing.skipped.insert(name, why.into());
    }
}
