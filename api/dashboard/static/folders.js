// A folder as one tar file. The Blob only refers to the files, so the browser reads them as it sends them.

const BLOCK = 512;
const encode = (text) => new TextEncoder().encode(text);
const isHidden = (path) => path.split("/").some((part) => part.startsWith("."));

/** Pairs of a path and a File, for all that lies below a dropped folder's entry. */
export async function filesBelow(folder, prefix = "") {
  const [reader, found] = [folder.createReader(), []];
  const nextBatch = () => new Promise((resolve, reject) => reader.readEntries(resolve, reject));
  for (let batch; (batch = await nextBatch()).length;) {
    const visits = batch
      .filter(({ name }) => !isHidden(name))
      .map(async (entry) =>
        entry.isDirectory
          ? filesBelow(entry, `${prefix}${entry.name}/`)
          : [[prefix + entry.name, await new Promise((resolve, reject) => entry.file(resolve, reject))]],
      );
    found.push(await Promise.all(visits));
  }
  return found.flat(2);
}

/** The same, for the files of a folder that was chosen in the browser's dialog. */
export const filesChosen = (files) =>
  [...files].map((file) => [file.webkitRelativePath.replace(/^[^/]*\//, ""), file]).filter(([path]) => !isHidden(path));

/** In POSIX's pax format, whose extended header takes a name of any length and script, and a size of 8 GiB or more. */
export function tar(files) {
  const member = (type, size, content) => [header(type, size), content, new Uint8Array(-size & (BLOCK - 1))];
  const parts = files
    .toSorted(([a], [b]) => (a < b ? -1 : 1)) // so that the same folder makes the same version
    .flatMap(([path, file]) => {
      const extended = encode(record("path", path) + record("size", file.size));
      return [...member("x", extended.length, extended), ...member("0", file.size, file)];
    });
  return new Blob([...parts, new Uint8Array(2 * BLOCK)]);
}

/** A record starts with its own length in bytes, which counts the digits of that length too. */
function record(key, value) {
  const rest = ` ${key}=${value}\n`;
  const size = encode(rest).length;
  return size + String(size + String(size).length).length + rest;
}

function header(type, size) {
  const block = new Uint8Array(BLOCK);
  const put = (offset, text) => block.set(encode(text), offset);
  const octal = (number, digits) => number.toString(8).padStart(digits, "0");
  put(0, "file");
  put(100, octal(0o644, 7));
  put(124, octal(size < 8 ** 11 ? size : 0, 11));
  put(148, " ".repeat(8)); // the checksum is taken with spaces in its own place
  put(156, type);
  put(257, "ustar\u000000");
  put(
    148,
    `${octal(
      block.reduce((sum, byte) => sum + byte, 0),
      6,
    )}\0`,
  );
  return block;
}
