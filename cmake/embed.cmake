# Writes OUTPUT, which defines device::sources() as the text of HEADERS under their names relative to ROOT.
set(entries "")
foreach(header IN LISTS HEADERS)
  file(RELATIVE_PATH name ${ROOT} ${header})
  file(READ ${header} text)
  string(APPEND entries "    {\"${name}\", R\"fusemm(${text})fusemm\"},\n")
endforeach()
file(
  WRITE ${OUTPUT}
  "#include \"gpu/device/sources.hpp\"

std::span<const fusemm::device::EmbeddedSource> fusemm::device::sources() {
  static constexpr EmbeddedSource kSources[] = {
${entries}  };
  return kSources;
}
")
