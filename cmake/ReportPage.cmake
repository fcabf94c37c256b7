# Folds src/report/page/ and Chart.js into report_page.hpp, so that a report needs no other file.
find_file(DPO_HPC_CHART_JS NAMES chart.umd.min.js chart.umd.js chart.min.js
  PATH_SUFFIXES share/javascript/chart.js lib/node_modules/chart.js/dist DOC "Chart.js 3 or 4, as one script")

function(dpo_report_page folder)
  set(parts ${PROJECT_SOURCE_DIR}/src/report/page)
  file(READ ${parts}/page.css style)
  file(READ ${parts}/charts.js charts)
  file(READ ${parts}/page.js script)
  if(DPO_HPC_CHART_JS)
    file(READ ${DPO_HPC_CHART_JS} library)
  else()
    message(WARNING "Chart.js was not found, so reports will have no charts. "
      "Install libjs-chart.js, or name the script with -DDPO_HPC_CHART_JS=FILE.")
  endif()
  file(READ ${parts}/page.html page)
  string(CONFIGURE "${page}" page @ONLY)
  string(REPLACE "{{data}}" ")page\";\ninline constexpr const char* kPageAfterData = R\"page(" page "${page}")
  file(CONFIGURE OUTPUT ${folder}/report_page.hpp @ONLY
    CONTENT "#pragma once\ninline constexpr const char* kPageBeforeData = R\"page(@page@)page\";\n")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS
    ${parts}/page.html ${parts}/page.css ${parts}/charts.js ${parts}/page.js)
endfunction()
