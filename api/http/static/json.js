/** Parses JSON. A large integer stays as it was written, since a double would round it. */
export const parseExactly = (text) =>
  JSON.parse(text, (_, value, { source } = {}) => {
    const isLarge = Number.isInteger(value) && !Number.isSafeInteger(value);
    return source && isLarge ? JSON.rawJSON(source) : value;
  });
